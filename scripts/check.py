"""What scripts/test runs once .venv is set up. Its arguments are pytest's."""

import subprocess
import sys
from pathlib import Path

ROOT, BIN = Path(__file__).resolve().parent.parent, Path(sys.executable).parent

# It is the standard library that differs between systems. Reading the other packages again would take a minute.
_OWN_CODE = (
    *("--no-site-packages", "--ignore-missing-imports", "--allow-subclassing-any", "--allow-untyped-decorators"),
    *("--no-warn-return-any", "--no-warn-unused-ignores", "--disable-error-code=import-untyped", "llmrun"),
)

STEPS = (
    ("ruff", "check", "."),
    ("ruff", "format", "--check", "."),
    ("mypy", "--platform=linux"),
    *(("mypy", f"--platform={each}", f"--cache-dir=.mypy_cache/{each}", *_OWN_CODE) for each in ("darwin", "win32")),
    ("lint-imports",),
    # The tests start hundreds of processes, which may be set to keep no bytecode.
    ("python", "-m", "compileall", "-q", "llmrun", "scripts"),
    # Most tests wait, or start processes, so three files run at once. `-n 0` runs one.
    ("pytest", "-n", "3", "--dist", "loadfile", *sys.argv[1:]),
)

if __name__ == "__main__":
    for program, *arguments in STEPS:
        if status := subprocess.call([BIN / program, *arguments], cwd=ROOT):
            sys.exit(status)
