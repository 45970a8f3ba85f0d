"""Runs the long commands of a set-up, with progress on standard error and the full output in a log."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from llmrun.errors import SetupError
from llmrun.system.paths import cache_folder


def toolchain_folder() -> Path:
    folder = cache_folder() / "toolchain"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(
    title: str, command: Sequence[str | Path], *, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> None:
    say(f"{title}...")
    log = toolchain_folder() / "last-step.log"
    progress = _NinjaProgress()
    with (
        log.open("w", encoding="utf-8", buffering=1) as sink,
        subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,  # a piped prompt is for llmrun, not for its set-up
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
        tail = "\n".join(line[:300] for line in log.read_text(encoding="utf-8").splitlines()[-20:])
        raise SetupError(f"{title} failed:\n{tail}\nThe whole output is in {log}. Fix the cause and run this again.")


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
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)  # or this file system has no locks
    return True


class _NinjaProgress:
    """A bar on a terminal; elsewhere a line for every tenth."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._tenths = -1

    def read(self, line: str) -> None:
        if match := re.search(r"(\w+)\.vcxproj -> ", line):  # Visual Studio gives no count
            say(f"  Built {match[1]}.")
        if not (match := re.match(r"\[(\d+)/(\d+)\]", line)):
            return
        done, total = int(match[1]), int(match[2])
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        text = f"  [{'#' * (30 * done // total):30}] {done}/{total}  {minutes}:{seconds:02}"
        if sys.stderr.isatty():
            print(f"\r{text}", end="\n" if done == total else "", file=sys.stderr, flush=True)
        elif 10 * done // total != self._tenths:
            self._tenths = 10 * done // total
            say(text)
