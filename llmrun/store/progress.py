"""This module shows the progress of downloads and conversions on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from llmrun.system.terminal import printable


@contextlib.contextmanager
def progress(title: str, total_bytes: int | None = None) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done. A terminal gets a bar, and a log a line for every tenth."""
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
