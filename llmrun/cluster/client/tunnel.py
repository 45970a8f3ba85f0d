"""This module starts and stops a tunnel, which gives a child process a loopback address for each paired worker.

The relaying itself runs in `tunnel_process`, so that it doesn't compete with the user's threads for the GIL.
"""

import collections
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from llmrun.errors import EngineError, Error, LostWorkerError
from llmrun.system.child_process import Child
from llmrun.types.workers import Worker

_ended_session_ids = collections.deque[str](maxlen=32)


@dataclass(frozen=True)
class TunnelConfig:
    """The first message to the tunnel's process, which answers with an address for each worker."""

    workers: tuple[Worker, ...]
    parent_pid: int
    session_id: str
    purpose: str  # for the workers to print
    has_weights: bool  # whether what comes before the first graph may be cached


class Loaded(NamedTuple):
    """A report of how many bytes of weights have gone to one of a worker's devices so far."""

    worker: str
    device: int
    size_bytes: int


class WorkerLost(NamedTuple):
    """The last message from the tunnel's process."""

    worker: str
    cause: str


def ended_sessions() -> list[str]:
    """Returns the ids of the sessions that this process closed last, for a probe to pass on.

    A worker that was cut off has not heard of their end, and would hold their memory until its deadline.
    """
    return list(_ended_session_ids)


class Tunnel:
    """Owns the tunnel's process, which ends as soon as it loses a worker. With no paired worker, there is no process.

    `workers` are those given, the paired ones with their loopback addresses. A thread of the tunnel's own calls
    `on_loaded` as weights pass, and `on_end` once the process has ended. Workers cache weights only if `on_loaded` is
    given.
    """

    def __init__(
        self,
        workers: Sequence[Worker],
        purpose: str,
        on_loaded: Callable[[Loaded], None] | None = None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.workers = tuple(workers)
        self._lost: WorkerLost | None = None
        self._ended = threading.Event()
        self._session_id = secrets.token_hex(16)
        self._child: Child | None = None
        paired = tuple(each for each in workers if each.paired)
        if not paired:
            return
        child = Child("llmrun.cluster.client.tunnel_process")
        self._child = child
        messages = child.messages()
        try:
            child.send(TunnelConfig(paired, os.getpid(), self._session_id, purpose, has_weights=bool(on_loaded)))
            addresses = next(messages, None)
            if isinstance(addresses, Error):
                raise addresses
            if not isinstance(addresses, dict):
                raise EngineError(f"The tunnel {child.cause_of_death()}")
        except BaseException:
            child.stop()
            raise
        self.workers = tuple(replace(each, address=addresses.get(each.name, each.address)) for each in workers)
        arguments = (messages, on_loaded, on_end)
        threading.Thread(target=self._read_messages, args=arguments, name="llmrun_tunnel", daemon=True).start()

    def close(self) -> LostWorkerError | None:
        """Stops the process, and returns the error for the worker that it had lost, if any. It may be called again."""
        if self._child:
            self._child.stop()
            self._ended.wait(1)  # Its last message may still be unread.
            if self._session_id not in _ended_session_ids:
                _ended_session_ids.append(self._session_id)
        if not self._lost:
            return None
        return LostWorkerError(f"Worker {self._lost.worker} was lost: {self._lost.cause}.", self._lost.worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Closes the tunnel. If a worker was lost, that is raised in place of whatever error llama.cpp made of it."""
        lost = self.close()
        if lost and isinstance(error, Error):
            raise lost from None

    def _read_messages(
        self,
        messages: Iterator[Loaded | WorkerLost],
        on_loaded: Callable[[Loaded], None] | None,
        on_end: Callable[[], None],
    ) -> None:
        for message in messages:
            if isinstance(message, WorkerLost):
                self._lost = message
                break
            if on_loaded:
                on_loaded(message)
        self._ended.set()
        on_end()
