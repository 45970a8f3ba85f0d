"""Brings the checkout's .venv up to date. With --dev, the test tools are installed too."""

import hashlib
import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
STAMP = VENV / "llmrun-setup.json"


def main() -> int:
    try:
        done = json.loads(STAMP.read_bytes())
    except (OSError, ValueError):
        done = {}
    files = b"".join(
        (ROOT / name).read_bytes() for name in ("pyproject.toml", "uv.lock", "llmrun/toolchain/aligned_new.cpp")
    )
    # Remembered, so that a user who gave it once keeps that build. An empty value goes back to detection.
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
        install(cmake_args, dev)
        if cmake_args != done.get("cmake_args"):  # the newer wish wins over an earlier `llmrun setup`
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


def install(cmake_args: str, dev: bool) -> None:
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
        run(
            "Installing Python packages into .venv",
            [uv, *sync, f"--python={sys.executable}", *([] if dev else ["--no-dev"])],
            cwd=ROOT,
            env={"UV_PROJECT_ENVIRONMENT": str(VENV)},
        )
        replace = ["pip", "install", "--no-deps", "--reinstall", "--compile-bytecode"]
        run("Installing llama.cpp into .venv", [uv, *replace, f"--python={VENV}", wheel], cwd=ROOT)
        aligned_new.build(VENV)
        # As an installer would, whatever PYTHONDONTWRITEBYTECODE says: compiling at each start takes a second.
        modules = ("cli.main", "cli.interactive.repl", "engine.bootstrap", "runtime.api", "server.app")
        imports = "; ".join(f"import llmrun.{each}" for each in modules)
        python = bin_folder(VENV) / "python"
        run("Checking the installation", [python, "-c", imports], cwd=ROOT, env={"PYTHONDONTWRITEBYTECODE": ""})


if __name__ == "__main__":
    sys.exit(main())
