"""Waits that Ctrl-C can interrupt. On Windows, one without a timeout can't be."""

import concurrent.futures
import contextlib
import queue
import sys
from typing import TypeVar

T = TypeVar("T")

_SLICE_S = 0.2 if sys.platform == "win32" else None


def next_of(items: "queue.SimpleQueue[T]") -> T:
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=_SLICE_S)


def result_of(future: concurrent.futures.Future[T]) -> T:
    while not future.done():
        concurrent.futures.wait([future], _SLICE_S)
    return future.result()
