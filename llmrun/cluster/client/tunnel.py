"""The parent's handle on a tunnel, which gives one child process loopback addresses for paired workers."""

import collections
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from llmrun.errors import EngineError, Error, LostWorkerError
from llmrun.system.child_process import Child
from llmrun.types.workers import Worker

_ended = collections.deque[str](maxlen=32)


@dataclass(frozen=True)
class Route:
    """The tunnel's first message, answered by an address for each worker."""

    workers: tuple[Worker, ...]
    parent_pid: int
    session: str
    purpose: str  # for the workers to show
    has_weights: bool  # whether what comes before the first graph may be cached


class Loaded(NamedTuple):
    worker: str
    device: int
    size_bytes: int  # of weights, so far


class Loss(NamedTuple):
    """The tunnel's last message."""

    worker: str
    cause: str


def ended_sessions() -> list[str]:
    """Of this process. A worker that was cut off would otherwise hold their memory until its deadline."""
    return list(_ended)


class Tunnel:
    """It ends as soon as it loses a worker. `workers` are those given, the paired ones with their addresses."""

    def __init__(
        self,
        workers: Sequence[Worker],
        purpose: str,
        on_loaded: Callable[[Loaded], None] | None = None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.workers = tuple(workers)
        self._loss: Loss | None = None
        self._over = threading.Event()
        self._session, self._child = secrets.token_hex(16), None
        if not (paired := tuple(each for each in workers if each.paired)):
            return
        self._child = child = Child("llmrun.cluster.client.tunnel_process")
        messages = child.messages()

        def follow() -> None:
            for message in messages:
                if isinstance(message, Loss):
                    self._loss = message
                    break
                if on_loaded:
                    on_loaded(message)
            self._over.set()
            on_end()

        try:
            child.send(Route(paired, os.getpid(), self._session, purpose, has_weights=bool(on_loaded)))
            if not isinstance(addresses := next(messages, None), dict):
                raise addresses if isinstance(addresses, Error) else EngineError(f"The tunnel {child.cause_of_death()}")
        except BaseException:
            child.stop()
            raise
        self.workers = tuple(replace(each, address=addresses.get(each.name, each.address)) for each in workers)
        threading.Thread(target=follow, name="llmrun_tunnel", daemon=True).start()

    def close(self) -> LostWorkerError | None:
        """Returns what it had lost by then."""
        if child := self._child:
            child.stop()
            self._over.wait(1)
            if self._session not in _ended:
                _ended.append(self._session)
        loss = self._loss
        return LostWorkerError(f"Worker {loss.worker} was lost: {loss.cause}.", loss.worker) if loss else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Whatever llama.cpp made of a loss, the loss is the cause."""
        if (loss := self.close()) and isinstance(error, Error):
            raise loss from None
