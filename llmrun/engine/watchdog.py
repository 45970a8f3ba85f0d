"""The watchdog ends an engine that is stuck waiting for a worker. llama.cpp has no timeouts of its own."""

import contextlib
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llmrun.engine.step_deadline import StepDeadline
from llmrun.errors import Error, StalledError, WorkerError

_TICK_S = 0.5
_BUSY_SHARE = 0.02  # of a core
_BLIND_WORK_S = 900  # where traffic can't be seen, one large tensor on a slow link looks like silence
_TCP_INFO = struct.Struct("=B119xQQ")  # the fields of Linux's tcp_info that `_Connection` has
_TCP_CLOSE = 7
_TCP_CLOSE_WAIT = 8


class Activity(NamedTuple):
    """Counters that stand still while the engine waits for a worker."""

    cpu_s: float
    disk_reads: int = 0
    traffic_bytes: int | None = None  # None where the system doesn't tell
    has_dead_connection: bool = False


class _Connection(NamedTuple):
    state: int
    acknowledged_bytes: int
    received_bytes: int


def watch(
    step_deadline: StepDeadline,
    patience: float,
    read: Callable[[], Activity],
    sleep: Callable[[float], None] = time.sleep,
) -> Error:
    """Blocks until the engine should end, and returns the reason. `patience` multiplies the deadlines.

    Time counts only while this machine neither computes nor reads nor sends. It is counted in ticks, so that a time in
    which this process stood still itself is not held against a worker.
    """
    before = read()
    serial = step_deadline.serial
    silent_s = 0.0
    while True:
        sleep(_TICK_S)
        now = read()
        deadline_s = step_deadline.deadline_s
        if now.has_dead_connection and before.has_dead_connection:
            return WorkerError("A worker closed its connection.")
        if step_deadline.serial != serial or _was_active(before, now):
            silent_s = 0
        else:
            silent_s += _TICK_S
        before = now
        serial = step_deadline.serial
        if now.traffic_bytes is None and not step_deadline.is_stepping:
            deadline_s = max(deadline_s, _BLIND_WORK_S)
        if silent_s > deadline_s * patience:
            return StalledError(f"The engine waited {silent_s:.0f} seconds for a worker.")


def read_activity() -> Activity:
    """Reads this process's counters. Only Linux tells of its disk reads and its traffic."""
    cpu_s = time.process_time() - _other_threads_s()
    if sys.platform != "linux":
        return Activity(cpu_s)
    import resource

    connections = list(_connections())
    return Activity(
        cpu_s,
        disk_reads=resource.getrusage(resource.RUSAGE_SELF).ru_inblock,
        traffic_bytes=sum(each.acknowledged_bytes + each.received_bytes for each in connections),
        has_dead_connection=any(each.state in (_TCP_CLOSE, _TCP_CLOSE_WAIT) for each in connections),
    )


def _was_active(before: Activity, now: Activity) -> bool:
    return (
        now.cpu_s - before.cpu_s > _BUSY_SHARE * _TICK_S
        or now.disk_reads != before.disk_reads
        or now.traffic_bytes != before.traffic_bytes
    )


def _other_threads_s() -> float:
    """Returns the CPU time of Python's threads but the decode thread. They go on tokenising while that one waits."""
    if sys.platform != "linux":
        return time.thread_time()
    # None of the engine's threads ever ends, so each one's clock can be read.
    others = (each.ident for each in threading.enumerate() if each is not threading.main_thread())
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in others if each)


def _connections() -> Iterator[_Connection]:
    """Yields the process's TCP connections. An engine has none but those to its workers."""
    if sys.platform != "linux":
        return
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError, struct.error):  # it has just been closed, or isn't TCP
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):  # noqa: PTH115
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                    info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                    yield _Connection(*_TCP_INFO.unpack(info))
