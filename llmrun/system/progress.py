"""This module shows the progress of downloads and conversions on standard error, or tells it to a watcher."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from llmrun.system.terminal import printable


class Progress(NamedTuple):
    """Says how far the download of one file, or one conversion, has come. Only a download has a size and a hash."""

    title: str
    total_bytes: int | None
    sha256: str | None
    done: float  # from 0 to 1


_watcher: ContextVar[Callable[[Progress], None] | None] = ContextVar("progress_watcher", default=None)


@contextlib.contextmanager
def watched_by(watcher: Callable[[Progress], None]) -> Iterator[None]:
    """Has this thread's progress go to `watcher`, and not to standard error.

    To stop the work, the watcher raises what is no Exception, as Ctrl-C does. A download is tried again after others.
    """
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextlib.contextmanager
def progress(
    title: str, total_bytes: int | None = None, sha256: str | None = None
) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done. A terminal gets a bar, and a log a line for every tenth."""
    if watcher := _watcher.get():
        yield lambda done: watcher(Progress(title, total_bytes, sha256, done))
        return

    title = printable(title)
    if not sys.stderr.isatty():
        yield _line_printer(f"{title} ({total_bytes / 1e6:,.0f} MB)" if total_bytes else title)
        return

    from rich import progress as rich
    from rich.console import Console

    amount = (rich.DownloadColumn(), rich.TransferSpeedColumn()) if total_bytes else (rich.TaskProgressColumn(),)
    label = rich.TextColumn("{task.description}", markup=False)
    columns = (label, rich.BarColumn(), *amount, rich.TimeRemainingColumn())
    with rich.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        total = total_bytes or 1
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done * total)


def _line_printer(title: str) -> Callable[[float], None]:
    shown_tenths = -1

    def show(done: float) -> None:
        nonlocal shown_tenths
        tenths = int(done * 10)
        if tenths > shown_tenths:
            shown_tenths = tenths
            print(f"{title}: {done:.0%}", file=sys.stderr, flush=True)

    return show
