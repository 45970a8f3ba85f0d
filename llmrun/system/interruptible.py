"""Waits in a way that Ctrl-C can interrupt. On Windows a wait without a timeout can't be, so it is cut in slices."""

import concurrent.futures
import contextlib
import queue
import sys
from typing import TypeVar

T = TypeVar("T")

_SLICE_S = 0.2 if sys.platform == "win32" else None


def next_of(items: "queue.SimpleQueue[T]") -> T:
    """Waits for a queue's next item, and returns it."""
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=_SLICE_S)


def result_of(future: concurrent.futures.Future[T]) -> T:
    """Waits for a future, and returns its result or raises its exception."""
    while not future.done():
        concurrent.futures.wait([future], _SLICE_S)
    return future.result()
