"""Divides the process's file descriptors between clients' connections and the server's own work.

A connection takes one descriptor. Without a reserve, idle connections could take them all, and a failover would then
be unable to start its engine.
"""

import contextlib
import sys
from collections.abc import Sequence

from llmrun.server import limits

# The usual soft limits, 256 and 1,024, would run out before the queue of requests is full.
_WANTED = 8 * limits.OPEN_REQUESTS

# The standard streams, the listener, the event loop, and the files that requests and imports open for a moment.
_FOR_SERVER = 48
# A child process holds three pipes, and five more descriptors while it starts. A model may have an engine and a
# planner, each perhaps beside its successor, and it reads its header and its cached profile.
_FOR_MODEL = 24
# A probe tries all of a worker's addresses at once, and opens sockets for mDNS.
_FOR_WORKER = 12


def raise_descriptor_limit() -> int | None:
    """Raises the soft limit as far as is useful and allowed, and returns it. Returns None where there is no limit."""
    if sys.platform == "win32":
        return None
    else:  # noqa: RET505 (mypy skips this branch on Windows, which has no `resource`)
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY:
            return None
        wanted = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
        if soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
        return soft


def guaranteed_connections(descriptor_limit: int) -> int:
    """Returns how many connections are allowed however many models there are.

    A pool may offer far more models than fit in memory together, and a reserve for them all would leave no room for a
    client.
    """
    return descriptor_limit // 4


def max_connections(descriptor_limit: int, workers_per_model: Sequence[int]) -> int:
    """Returns how many connections leave enough descriptors for every model to load or fail over at the same time."""
    reserve = _FOR_SERVER + sum(_FOR_MODEL + _FOR_WORKER * workers for workers in workers_per_model)
    return max(descriptor_limit - reserve, guaranteed_connections(descriptor_limit))
