"""Exports an earlier commit of llmrun, so that a benchmark can run it beside this one."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from llmrun.errors import Error

DEFAULT_COMMIT = "370c134"  # keeps one step in flight

_REPOSITORY = Path(__file__).parents[2]


@contextlib.contextmanager
def exported(commit: str) -> Iterator[Path]:
    """Yields a temporary folder with that commit's files. Raises if git can't export it."""
    command = ["git", "-C", str(_REPOSITORY), "archive", "--format=tar", "--end-of-options", commit]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        raise Error(f"git can't export the baseline {commit}: {archive.stderr.decode(errors='replace').strip()}")
    with tempfile.TemporaryDirectory(prefix="llmrun-") as folder:
        subprocess.run(["tar", "-x", "-f", "-", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder)
