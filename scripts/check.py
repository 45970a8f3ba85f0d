"""What scripts/test runs once .venv is set up. Its arguments are pytest's."""

import subprocess
import sys
from pathlib import Path

ROOT, BIN = Path(__file__).resolve().parent.parent, Path(sys.executable).parent

STEPS = (
    ("ruff", "check", "."),
    ("ruff", "format", "--check", "."),
    ("mypy", "--platform=linux"),
    # These take over the cache of the first, and check again only what depends on the platform.
    ("mypy", "--platform=darwin"),
    ("mypy", "--platform=win32"),
    ("lint-imports",),
    # The tests start hundreds of processes, which may be set to keep no bytecode.
    ("python", "-m", "compileall", "-q", "llmrun", "scripts"),
    # Most tests wait, or start processes, so two files run at once. `-n 0` runs one.
    ("pytest", "-n", "2", "--dist", "loadfile", *sys.argv[1:]),
)

if __name__ == "__main__":
    for program, *arguments in STEPS:
        if status := subprocess.call([BIN / program, *arguments], cwd=ROOT):
            sys.exit(status)
