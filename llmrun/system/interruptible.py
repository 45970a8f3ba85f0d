"""Waits in a way that Ctrl-C can interrupt. On Windows a wait without a timeout can't be, so it is cut in slices."""

import contextlib
import math
import queue
import sys
import time
from typing import TypeVar

T = TypeVar("T")

_SLICE_S = 0.2 if sys.platform == "win32" else 3600.0


def next_of(items: "queue.SimpleQueue[T]", timeout_s: float = math.inf) -> T:
    """Waits for a queue's next item, and returns it. Raises TimeoutError if none comes in time."""
    deadline = time.monotonic() + timeout_s
    while (left_s := deadline - time.monotonic()) > 0:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=min(left_s, _SLICE_S))
    raise TimeoutError
