"""Progress of downloads and conversions, on standard error: a bar on a terminal, elsewhere a line for every tenth."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from llmrun.system.terminal import printable


@contextlib.contextmanager
def progress(title: str, total_bytes: int | None = None) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done."""
    title = printable(title)
    if not sys.stderr.isatty():
        yield _lines(f"{title} ({total_bytes / 1e6:,.0f} MB)" if total_bytes else title)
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


def _lines(title: str) -> Callable[[float], None]:
    shown = -1

    def show(done: float) -> None:
        nonlocal shown
        if int(done * 10) > shown:
            shown = int(done * 10)
            print(f"{title}: {done:.0%}", file=sys.stderr, flush=True)

    return show
