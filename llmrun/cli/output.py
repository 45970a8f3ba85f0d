"""Prints messages, tables and the log for the commands, with control characters made harmless."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from llmrun.system.terminal import printable


def say(message: str) -> None:
    """Prints to standard error, where all but a command's result goes."""
    print(printable(message), file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(*table_lines(header, rows), sep="\n")


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yields aligned lines. They are never wrapped or cut, so that names can be copied and lines can be filtered."""
    lines = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()


def show_log(verbose: bool) -> None:
    """Sends llmrun's log to standard error; if `verbose`, llama.cpp's whole log too."""
    import logging

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(record.getMessage())

    logger = logging.getLogger("llmrun")
    logger.addHandler(Handler())
    logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
    logging.getLogger("llmrun.progress").setLevel(logging.INFO)
