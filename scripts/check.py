"""Runs the linter, the type checker, the import rules and the tests, once scripts/test has set up .venv.

Its arguments are pytest's, but for `--quick`. That checks types for one system only, leaves out the tests marked
`slow`, and has the tests that generate examples try fewer. With pytest's `--thorough`, they try the most.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Command = Sequence[str]

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent

CHECKS = (
    ("mypy", "--platform=linux"),
    ("ruff", "check", "."),
    ("ruff", "format", "--check", "."),
    ("lint-imports",),
)
# Each system has a cache of its own, or the three runs would keep invalidating each other's.
OTHER_SYSTEMS_CHECKS = (
    ("mypy", "--platform=darwin", "--cache-dir=.mypy_cache/darwin", "llmrun"),
    ("mypy", "--platform=win32", "--cache-dir=.mypy_cache/win32", "llmrun"),
)
# By default, xdist would leave the files with the fewest tests, which are the slowest, to run alone at the end.
PYTEST = ("pytest", "--dist", "loadfile", "--no-loadscope-reorder")
# Many slow tests wait, so more files run at once than there may be cores. The quick ones only compute.
WHOLE_FLAGS = ("-n", "4")
QUICK_FLAGS = ("-n", "2", "-m", "not slow")
QUICK_EXAMPLES = "20"
WHOLE_EXAMPLES = "60"


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    # The tests start hundreds of processes, each of which would otherwise compile what it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    pytest_arguments = [each for each in arguments if each != "--quick"]
    if "--quick" in arguments:
        return _run_quick(pytest_arguments)
    return _run_whole(pytest_arguments)


def _run_whole(pytest_arguments: Sequence[str]) -> int:
    """Runs the tests only if all checks pass, since they take over ten minutes."""
    if "--thorough" not in pytest_arguments:
        os.environ.setdefault("LLMRUN_TEST_EXAMPLES", WHOLE_EXAMPLES)
    checks = (*CHECKS, *OTHER_SYSTEMS_CHECKS)
    with ThreadPoolExecutor(3) as threads:
        failures = list(threads.map(_check, checks))
    return _report(failures) or _run((*PYTEST, *WHOLE_FLAGS, *pytest_arguments))


def _run_quick(pytest_arguments: Sequence[str]) -> int:
    """Runs the checks beside the tests, since mypy alone would leave all cores but one idle."""
    os.environ.setdefault("LLMRUN_TEST_EXAMPLES", QUICK_EXAMPLES)
    with ThreadPoolExecutor(1) as thread:
        failures = thread.map(_check, CHECKS)
        tests_status = _run((*PYTEST, *QUICK_FLAGS, *pytest_arguments))
        return _report(list(failures)) or tests_status


def _run(command: Command) -> int:
    return subprocess.call([BIN / command[0], *command[1:]], cwd=ROOT)


def _check(command: Command) -> str | None:
    """Runs one check. If it fails, returns its output and its name."""
    result = subprocess.run(
        [BIN / command[0], *command[1:]], cwd=ROOT, capture_output=True, encoding="utf-8", errors="replace"
    )
    if result.returncode == 0:
        return None
    return f"{result.stdout}{result.stderr}Failed: {' '.join(command)}"


def _report(failures: Sequence[str | None]) -> int:
    """Prints what the failed checks said, and returns the exit status."""
    if not any(failures):
        print("The linter, the type checker and the import rules found nothing.", flush=True)
        return 0
    print(*filter(None, failures), sep="\n\n", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
