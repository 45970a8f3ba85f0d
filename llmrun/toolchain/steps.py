"""This module runs the long commands of a set-up, with progress on standard error and their output in a log."""

import contextlib
import os
import re
import subprocess
import sys
import tarfile
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from llmrun.errors import SetupError
from llmrun.system.paths import cache_folder

_TAIL_LINES = 20  # of a failed step's output, in its error
_TAIL_LINE_CHARACTERS = 300
_BAR_WIDTH = 30


def toolchain_folder() -> Path:
    """Returns the folder of llama.cpp's source and builds, which it makes."""
    folder = cache_folder() / "toolchain"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def say(message: str) -> None:
    """Prints to standard error, since a set-up may run inside a command whose output is piped."""
    print(message, file=sys.stderr, flush=True)


def run(
    title: str, command: Sequence[str | Path], *, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> None:
    """Runs a command, with `env` added to the environment. Raises SetupError, with its last lines, if it fails."""
    say(f"{title}...")
    log = toolchain_folder() / "last-step.log"
    progress = _NinjaProgress()
    with (
        log.open("w", encoding="utf-8", buffering=1) as sink,
        subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,  # A piped prompt is for llmrun, not for its set-up.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            sink.write(line)
            progress.read(line)
    if process.returncode:
        last_lines = log.read_text(encoding="utf-8").splitlines()[-_TAIL_LINES:]
        tail = "\n".join(line[:_TAIL_LINE_CHARACTERS] for line in last_lines)
        raise SetupError(f"{title} failed:\n{tail}\nThe whole output is in {log}. Fix the cause and run this again.")


def unpack(archive: Path, folder: Path) -> None:
    """Unpacks a zip file or a tar file into the folder. No member can land outside it."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(folder)
    else:
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # missing before Python 3.11.4
            tar.extractall(folder)


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Keeps two set-ups out of one build folder. The system drops the lock if its holder is killed."""
    with (toolchain_folder() / "lock").open("w") as file:
        if not _try_lock(file.fileno()):
            say("Waiting for another llmrun set-up to finish...")
            while not _try_lock(file.fileno()):
                time.sleep(0.5)
        yield


def _try_lock(descriptor: int) -> bool:
    """Returns False if another process holds the file's lock, and takes it otherwise."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        pass  # This file system has no locks, so the set-up goes on without one.
    return True


class _NinjaProgress:
    """Shows Ninja's count of build steps, as a bar on a terminal, and elsewhere as a line for every tenth."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._shown_tenths = -1

    def read(self, line: str) -> None:
        if match := re.search(r"(\w+)\.vcxproj -> ", line):  # Visual Studio gives no count.
            say(f"  Built {match[1]}.")
        match = re.match(r"\[(\d+)/(\d+)\]", line)
        if not match:
            return
        done, total = map(int, match.groups())
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        bar = "#" * (_BAR_WIDTH * done // total)
        text = f"  [{bar:{_BAR_WIDTH}}] {done}/{total}  {minutes}:{seconds:02}"
        tenths = 10 * done // total
        if sys.stderr.isatty():
            print(f"\r{text}", end="\n" if done == total else "", file=sys.stderr, flush=True)
        elif tenths != self._shown_tenths:
            self._shown_tenths = tenths
            say(text)
