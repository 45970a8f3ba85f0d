"""Holds one engine process and its tunnel, from the side of the user's process."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from llmrun.cluster.client.tunnel import Loaded, Tunnel
from llmrun.config.units import size
from llmrun.engine.protocol import Command, Event, Load, Ready
from llmrun.errors import EngineError, Error, KilledError, OutOfMemoryError, WorkerError
from llmrun.system.child_process import Child
from llmrun.types.devices import remote_devices

_RPC_ABORT = "Remote RPC server crashed"  # what llama.cpp logs when it loses a worker
_PROGRESS_LOG_S = 1.0

_progress_log = logging.getLogger("llmrun.progress")


class EngineClient:
    """Starts an engine process that loads a model. One thread reads it and stops it; any may `send` and `kill`.

    `on_progress` gets a paired device's name and the share of its weights that has arrived, on the tunnel's thread.
    """

    def __init__(self, load: Load, name: str, on_progress: Callable[[str, float], None]) -> None:
        self._plan = load.plan
        self._on_progress = on_progress
        self._logged_at: dict[str, float] = {}  # by device
        self._child = Child("llmrun.engine")
        try:
            self._tunnel = Tunnel(load.plan.recipe.paired, name, self._report_progress, on_end=self._child.stop)
        except BaseException:
            self._child.stop()
            raise
        self._child.send(replace(load, paired=self._tunnel.workers))
        self._messages = self._child.messages()
        self.pid = self._child.pid

    def wait_ready(self) -> Ready:
        """Waits until the model is loaded, or raises why it can't be."""
        message = next(self._messages, None)
        if isinstance(message, Ready):
            return message
        error = self._cause_of_end(message, "\nCheck the load options and the file.")
        # A GPU's kernels take scratch memory in the first step, and abort or fail it where there is none.
        if isinstance(error, EngineError) and OutOfMemoryError.SIGNS.search(str(error)):
            raise OutOfMemoryError(str(error), "")
        raise error

    def events(self) -> Iterator[list[tuple[int, Event]]]:
        """Yields the engine's events until the process ends, and then raises why it did."""
        while isinstance(message := next(self._messages, None), list):
            yield message
        raise self._cause_of_end(message)

    def send(self, id: int, command: Command) -> None:
        """Queues a command without blocking."""
        self._child.send((id, command))

    def kill(self) -> None:
        """Kills the process without waiting for its end."""
        self._child.kill()

    def stop(self) -> None:
        """Kills the process and its tunnel, and returns when they hold no memory or worker any more."""
        self._child.stop()
        self._tunnel.close()

    def _cause_of_end(self, reported: Error | None, advice: str = "") -> Error:
        """Stops the process and returns the best account of its end: the tunnel's, its own, or its exit status."""
        cause = "" if reported else self._child.cause_of_death()
        self._child.stop()
        if known := self._tunnel.close() or reported:
            return known
        if self._child.was_killed():
            return KilledError(f"The engine {cause}")
        if _RPC_ABORT in cause:
            return WorkerError("A worker closed its connection.")
        return EngineError(f"The engine {cause}{advice}")

    def _report_progress(self, loaded: Loaded) -> None:
        devices = remote_devices(worker for worker in self._plan.recipe.paired if worker.name == loaded.worker)
        name = devices[loaded.device].name
        weights_bytes = sum(device.weights_bytes for device in self._plan.devices if device.name == name)
        if not weights_bytes:
            return
        share = min(1, loaded.size_bytes / weights_bytes)
        self._on_progress(name, share)
        if time.monotonic() - self._logged_at.get(name, 0) > _PROGRESS_LOG_S:
            self._logged_at[name] = time.monotonic()
            _progress_log.info("Loading %s: %d%% of %s", name, 100 * share, size(weights_bytes))
