"""Brings the checkout's .venv up to date. With --dev, the test tools are installed too.

It takes the flags of `llmrun setup`, so that a first `scripts/run setup --build` fetches no archive on its way.

It runs before every `scripts/run`, perhaps with no package installed. So it uses only the standard library, and imports
llmrun's toolchain only when there is work to do.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmrun.toolchain.builds import Build
    from llmrun.toolchain.selection import SetupRequest

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
STAMP = VENV / "llmrun-setup.json"  # records what the last finished set-up was made from

INTERRUPTED = 130  # the exit status after Ctrl-C

_INPUT_FILES = ("pyproject.toml", "uv.lock", "llmrun/toolchain/aligned_new.cpp")
_BINDINGS = "llama-cpp-python"


def main() -> int:
    """Installs unless the stamp is current, and returns the exit status."""
    try:
        done = json.loads(STAMP.read_bytes())
    except (OSError, ValueError):
        done = {}
    files = b"".join((ROOT / name).read_bytes() for name in _INPUT_FILES)
    # The stamp keeps CMAKE_ARGS, so that a user need give it only once. An empty value goes back to detection.
    cmake_args = os.environ.get("CMAKE_ARGS", str(done.get("cmake_args", ""))).strip()
    dev = "--dev" in sys.argv or bool(done.get("dev"))
    wanted = {
        "version": 1,
        "root": str(ROOT),
        "files": hashlib.sha256(files).hexdigest(),
        "cmake_args": cmake_args,
        "dev": dev,
    }
    if wanted == done and Path(sys.prefix) == VENV:
        return 0

    sys.path.insert(0, str(ROOT))
    from llmrun.errors import SetupError
    from llmrun.toolchain import builds

    try:
        has_new_args = cmake_args != done.get("cmake_args")
        if done:  # If this run is interrupted, .venv may lack its libraries, so the next must not take it for finished.
            _write_stamp(done | {"files": ""})
        install(cmake_args, dev=dev, keeps_build=not has_new_args)
        if has_new_args:  # new CMAKE_ARGS override an earlier `llmrun setup`
            builds.forget(VENV)
    except (SetupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on from here.", file=sys.stderr)
        return INTERRUPTED
    _write_stamp(wanted)
    return 0


def install(cmake_args: str, *, dev: bool, keeps_build: bool) -> None:
    """Installs the locked packages into .venv, and llama.cpp unless a whole build is there to keep."""
    from llmrun.toolchain import aligned_new
    from llmrun.toolchain.source import VERSION
    from llmrun.toolchain.steps import exclusively, run
    from llmrun.toolchain.tools import bin_folder

    with exclusively():
        _sync("Installing Python packages into .venv", f"--no-install-package={_BINDINGS}", dev=dev)
        build = _installed_build() if keeps_build else None
        if not (build and build.version == VERSION and build.has_rpc and build.has_vision):
            _install_llama_cpp(_request(build, cmake_args), dev=dev)
        aligned_new.build_if_possible(VENV)
        # These imports write bytecode whatever PYTHONDONTWRITEBYTECODE says, which saves a second at each start.
        modules = ("cli.main", "cli.interactive.repl", "engine.bootstrap", "runtime.api", "server.app")
        imports = "; ".join(f"import llmrun.{each}" for each in modules)
        python = bin_folder(VENV) / "python"
        run("Checking the installation", [python, "-c", imports], cwd=ROOT, env={"PYTHONDONTWRITEBYTECODE": ""})


def _write_stamp(content: dict[str, object]) -> None:
    unfinished = STAMP.with_suffix(".tmp")
    unfinished.write_text(json.dumps(content), encoding="utf-8")
    unfinished.replace(STAMP)


def _sync(title: str, *flags: str, dev: bool) -> None:
    from llmrun.toolchain.steps import run
    from llmrun.toolchain.tools import ensure_uv

    sync = ["sync", "--frozen", "--inexact", "--compile-bytecode", f"--python={sys.executable}", *flags]
    if not dev:
        sync.append("--no-dev")
    run(title, [ensure_uv(), *sync], cwd=ROOT, env={"UV_PROJECT_ENVIRONMENT": str(VENV)})


def _installed_build() -> "Build | None":
    """Returns .venv's llama-cpp-python. This process may run in another environment."""
    from llmrun.toolchain.builds import Build, libraries_of

    for packages in (*VENV.glob("lib/*/site-packages"), VENV / "Lib" / "site-packages"):
        for metadata in packages.glob("llama_cpp_python-*.dist-info"):
            return Build(libraries_of(packages), metadata.stem.partition("-")[2])
    return None


def _install_llama_cpp(request: "SetupRequest", *, dev: bool) -> None:
    """Installs the bindings with the libraries of an archive, or else llmrun's own build of both."""
    from llmrun.toolchain import selection
    from llmrun.toolchain.steps import run
    from llmrun.toolchain.tools import ensure_uv
    from llmrun.toolchain.wheel import ensure_wheel

    if archives := selection.archives_to_try(request):
        without_libraries = f"--config-settings-package={_BINDINGS}:wheel.cmake=false"
        _sync(f"Installing {_BINDINGS}'s Python files", without_libraries, f"--reinstall-package={_BINDINGS}", dev=dev)
        if _install_archive([each.name for each in archives]):
            return
    wheel = ensure_wheel(selection.backend_to_compile(request))
    replace = ["pip", "install", "--no-deps", "--reinstall", "--compile-bytecode"]
    run("Installing llama.cpp into .venv", [ensure_uv(), *replace, f"--python={VENV}", wheel], cwd=ROOT)


def _install_archive(names: list[str]) -> bool:
    """Returns whether one of the archives works, and is installed. The child process says why any doesn't."""
    import subprocess

    from llmrun.toolchain.tools import bin_folder

    command = [str(bin_folder(VENV) / "python"), str(ROOT / "scripts" / "setup_archive.py"), *names]
    status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    if status == INTERRUPTED:
        raise KeyboardInterrupt
    return status == 0


def _request(old_build: "Build | None", cmake_args: str) -> "SetupRequest":
    """Returns what the flags ask for, or else what an earlier `llmrun setup` did. A wrong flag is left to that."""
    import argparse

    from llmrun.toolchain import builds
    from llmrun.toolchain.backend import BACKEND_NAMES
    from llmrun.toolchain.selection import SetupRequest

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--backend", nargs="?", type=str.lower)
    parser.add_argument("--build", action="store_true")
    flags, _ = parser.parse_known_args()
    backend = flags.backend if flags.backend in BACKEND_NAMES else None
    if old_build and not flags.backend:
        return SetupRequest.replacing(
            old_build, builds.asked_backend(), flags.build or builds.asked_to_compile(), cmake_args
        )
    return SetupRequest(backend, flags.build, cmake_args)


if __name__ == "__main__":
    sys.exit(main())
