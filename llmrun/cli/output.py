"""Small pieces of output that several commands share."""

import sys
from collections.abc import Iterable, Sequence

from llmrun.terminal import printable


def say(message: str) -> None:
    """All but a command's result goes to standard error."""
    print(printable(message), file=sys.stderr, flush=True)


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Never wrapped or cut, so that names can be copied and lines can be filtered."""
    lines = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def show_log(verbose: bool) -> None:
    """Sends llmrun's log to standard error; if `verbose`, llama.cpp's whole log too."""
    import logging

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(record.getMessage())

    logger = logging.getLogger("llmrun")
    logger.addHandler(Handler())
    logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
