"""Brings the checkout's .venv up to date. With --dev, the test tools are installed too.

It runs before every `scripts/run`, perhaps with no package installed. So it uses only the standard library, and imports
llmrun's toolchain only when there is work to do.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
STAMP = VENV / "llmrun-setup.json"  # records what the last finished set-up was made from

_INPUT_FILES = ("pyproject.toml", "uv.lock", "llmrun/toolchain/aligned_new.cpp")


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
        install(cmake_args, dev=dev)
        if cmake_args != done.get("cmake_args"):  # new CMAKE_ARGS override an earlier `llmrun setup`
            builds.forget(VENV)
    except (SetupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on from here.", file=sys.stderr)
        return 130
    unfinished = STAMP.with_suffix(".tmp")
    unfinished.write_text(json.dumps(wanted), encoding="utf-8")
    unfinished.replace(STAMP)
    return 0


def install(cmake_args: str, *, dev: bool) -> None:
    """Installs the locked packages and llmrun's own build of llama-cpp-python into .venv."""
    from llmrun.toolchain import aligned_new
    from llmrun.toolchain.backend import choose
    from llmrun.toolchain.steps import exclusively, run
    from llmrun.toolchain.tools import bin_folder, ensure_tools
    from llmrun.toolchain.wheel import ensure_wheel

    with exclusively():
        tools = ensure_tools()
        wheel = ensure_wheel(tools, choose(cmake_args))
        uv = tools.bin / "uv"
        sync = ["sync", "--frozen", "--inexact", "--compile-bytecode", "--no-install-package=llama-cpp-python"]
        sync.append(f"--python={sys.executable}")
        if not dev:
            sync.append("--no-dev")
        run("Installing Python packages into .venv", [uv, *sync], cwd=ROOT, env={"UV_PROJECT_ENVIRONMENT": str(VENV)})
        replace = ["pip", "install", "--no-deps", "--reinstall", "--compile-bytecode"]
        run("Installing llama.cpp into .venv", [uv, *replace, f"--python={VENV}", wheel], cwd=ROOT)
        aligned_new.build(VENV)
        # These imports write bytecode whatever PYTHONDONTWRITEBYTECODE says, which saves a second at each start.
        modules = ("cli.main", "cli.interactive.repl", "engine.bootstrap", "runtime.api", "server.app")
        imports = "; ".join(f"import llmrun.{each}" for each in modules)
        python = bin_folder(VENV) / "python"
        run("Checking the installation", [python, "-c", imports], cwd=ROOT, env={"PYTHONDONTWRITEBYTECODE": ""})


if __name__ == "__main__":
    sys.exit(main())
