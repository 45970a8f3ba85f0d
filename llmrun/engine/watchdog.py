"""Ends an engine that waits for a worker in vain. llama.cpp has no timeouts, and a frozen worker looks busy."""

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
_TCP_INFO = struct.Struct("=B119xQQ")  # Linux's: the state, the bytes acknowledged and the bytes received
_CLOSE, _CLOSE_WAIT = 7, 8


class Signs(NamedTuple):
    """Of life. Each only grows, or changes."""

    cpu_s: float
    disk_reads: int = 0
    traffic_bytes: int | None = None
    has_dead_connection: bool = False


def watch(
    step_deadline: StepDeadline, patience: float, read: Callable[[], Signs], sleep: Callable[[float], None] = time.sleep
) -> Error:
    """Returns when the engine is to end. Time counts only while this machine neither computes nor reads nor sends.

    It is counted in ticks, so that a time in which this process stood still itself is not held against a worker.
    """
    before, serial, silent_s = read(), step_deadline.serial, 0.0
    while True:
        sleep(_TICK_S)
        now, deadline_s = read(), step_deadline.deadline_s
        if now.has_dead_connection and before.has_dead_connection:
            return WorkerError("A worker closed its connection.")
        is_alive = (
            step_deadline.serial != serial
            or now.cpu_s - before.cpu_s > _BUSY_SHARE * _TICK_S
            or now[1:3] != before[1:3]
        )
        before, serial, silent_s = now, step_deadline.serial, 0 if is_alive else silent_s + _TICK_S
        if now.traffic_bytes is None and not step_deadline.is_stepping:
            deadline_s = max(deadline_s, _BLIND_WORK_S)
        if silent_s > deadline_s * patience:
            return StalledError(f"The engine waited {silent_s:.0f} seconds for a worker.")


def read_signs() -> Signs:
    cpu_s = time.process_time() - _other_threads_s()
    if sys.platform != "linux":
        return Signs(cpu_s)
    import resource

    connections = list(_connections())
    return Signs(
        cpu_s,
        resource.getrusage(resource.RUSAGE_SELF).ru_inblock,
        sum(sent + received for _, sent, received in connections),
        any(state in (_CLOSE, _CLOSE_WAIT) for state, *_ in connections),
    )


def _other_threads_s() -> float:
    """Python's threads but the decode loop's, which go on tokenising for new requests while that one waits."""
    if sys.platform != "linux":
        return time.thread_time()
    others = (each.ident for each in threading.enumerate() if each is not threading.main_thread())  # none ever ends
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in others if each)


def _connections() -> Iterator[tuple[int, ...]]:
    """An engine's only TCP connections are those to its workers."""
    if sys.platform != "linux":
        return
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError, struct.error):  # it has just been closed, or isn't TCP
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):  # noqa: PTH115
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as twin:
                    yield _TCP_INFO.unpack(twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
