"""Writes the server's log, with times, to standard error and to a file. No request ever waits for either."""

import contextlib
import functools
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from llmrun.errors import ArgumentError
from llmrun.system.terminal import printable

_MOST_WAITING_LINES = 10_000
_FLUSH_S = 2

_log = logging.getLogger("llmrun")


class _ThreadedHandler(logging.Handler):
    """Writes on a thread, and drops lines when that is stuck, as behind a pipe that nobody reads or a held terminal."""

    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._write = write
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_WAITING_LINES)
        self._thread = threading.Thread(target=self._write_lines, name="llmrun_log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            text = printable(self.format(record)).replace("\n", "\n    ")  # so that only a record's start has no indent
            self._lines.put_nowait(f"{text}\n")

    def finish(self) -> None:
        """Waits briefly for the lines that are left."""
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(_FLUSH_S)

    def _write_lines(self) -> None:
        is_failing = False
        while (line := self._lines.get()) is not None:
            try:
                self._write(line)
                is_failing = False
            except OSError as error:
                if not is_failing:
                    _log.warning("Lines of the log are being lost: %s", error)
                is_failing = True


@contextlib.contextmanager
def server_log(file: str | None) -> Iterator[None]:
    """Takes the place of the command's usual log for the block. Raises ArgumentError if the file can't be written."""
    _log.setLevel(min(_log.level, logging.INFO))  # so that requests, loads, unloads and crashes are logged
    writers = [_write_to_standard_error]
    if file is not None:
        path = Path(os.path.expanduser(file)).absolute()  # noqa: PTH111 (Path's own raises for an unknown ~user)
        try:
            _append(path, "")
        except OSError as error:
            raise ArgumentError(f"The log can't be written to {file}: {error.strerror}. Pick another place.") from None
        writers.append(functools.partial(_append, path))
    handlers = [_ThreadedHandler(write) for write in writers]
    usual = _log.handlers
    _log.handlers = [*handlers]
    try:
        yield
    finally:
        _log.handlers = usual
        for handler in handlers:
            handler.finish()


def _write_to_standard_error(text: str) -> None:
    """Goes round sys.stderr, whose lock a stuck thread would hold at the process's exit."""
    data = text.encode(sys.stderr.encoding, "backslashreplace")
    while data:
        data = data[os.write(sys.stderr.fileno(), data) :]


def _append(path: Path, text: str) -> None:
    """Opens the file anew each time, so that logrotate may move it."""
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
