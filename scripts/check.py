"""What scripts/test runs once .venv is set up. Its arguments are pytest's."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT, BIN = Path(__file__).resolve().parent.parent, Path(sys.executable).parent

CHECKS = (
    ("mypy", "--platform=linux"),
    *(("mypy", f"--platform={each}", f"--cache-dir=.mypy_cache/{each}", "llmrun") for each in ("darwin", "win32")),
    ("ruff", "check", "."),
    ("ruff", "format", "--check", "."),
    ("lint-imports",),
    # The tests start hundreds of processes, which may be set to keep no bytecode.
    ("python", "-m", "compileall", "-q", "llmrun", "scripts"),
)
# Most tests wait, or start processes, so three files run at once. `-n 0` runs one. By default, xdist would leave the
# files with the fewest tests, which are the slowest, to run alone at the end.
TESTS = ("pytest", "-n", "3", "--dist", "loadfile", "--no-loadscope-reorder")


def run(command: tuple[str, ...]) -> int:
    return subprocess.call([BIN / command[0], *command[1:]], cwd=ROOT)


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as threads:
        failed = [" ".join(each) for each, status in zip(CHECKS, threads.map(run, CHECKS), strict=True) if status]
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else run((*TESTS, *sys.argv[1:])))
