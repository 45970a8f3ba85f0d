"""Waits in a way that Ctrl-C can interrupt. On Windows a wait without a timeout can't be, so it is cut in slices."""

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
