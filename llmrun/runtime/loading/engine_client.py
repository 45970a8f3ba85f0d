"""One engine process with its tunnel, from the parent's side."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace

from llmrun.cluster.client.tunnel import Loaded, Tunnel
from llmrun.config.units import size
from llmrun.engine.protocol import Command, Event, Load, Ready
from llmrun.errors import EngineError, Error, KilledError, OutOfMemoryError, WorkerError
from llmrun.system.child_process import Child
from llmrun.types.devices import remote_devices

_RPC_ABORT = "Remote RPC server crashed"
_PROGRESS_S = 1.0

_progress = logging.getLogger("llmrun.progress")


class EngineClient:
    def __init__(self, load: Load, name: str) -> None:
        self._plan, self._shown_at = load.plan, dict[str, float]()
        self.loaded: dict[str, float] = {}  # the share of each paired device's weights
        self._child = Child("llmrun.engine")
        try:
            self._tunnel = Tunnel(load.plan.recipe.paired, name, self._show_progress, on_end=self._child.stop)
        except BaseException:
            self._child.stop()
            raise
        self._child.send(replace(load, paired=self._tunnel.workers))
        self._messages = self._child.messages()
        self.pid = self._child.pid

    def wait_ready(self) -> Ready:
        if isinstance(message := next(self._messages, None), Ready):
            return message
        error = self._end(message, "\nCheck the load options and the file.")
        # A GPU's kernels take scratch memory in the first step, and abort or fail it where there is none.
        if isinstance(error, EngineError) and OutOfMemoryError.SIGNS.search(str(error)):
            raise OutOfMemoryError(str(error), "")
        raise error

    def events(self) -> Iterator[list[tuple[int, Event]]]:
        """Until the process ends, and then it raises why."""
        while isinstance(message := next(self._messages, None), list):
            yield message
        raise self._end(message)

    def send(self, id: int, command: Command) -> None:
        """Never blocks, and is safe in a finaliser."""
        self._child.send((id, command))

    def stop(self) -> None:
        self._child.stop()
        self._tunnel.close()

    def _end(self, last_words: Error | None, advice: str = "") -> Error:
        cause = "" if last_words else self._child.cause_of_death()
        self._child.stop()
        if known := self._tunnel.close() or last_words:
            return known
        if self._child.was_killed():
            return KilledError(f"The engine {cause}")
        if _RPC_ABORT in cause:
            return WorkerError("A worker closed its connection.")
        return EngineError(f"The engine {cause}{advice}")

    def _show_progress(self, loaded: Loaded) -> None:
        devices = remote_devices(each for each in self._plan.recipe.paired if each.name == loaded.worker)
        for planned in self._plan.devices:
            if (name := planned.name) == devices[loaded.device].name and planned.weights_bytes:
                self.loaded[name] = share = min(1, loaded.size_bytes / planned.weights_bytes)
                if time.monotonic() - self._shown_at.get(name, 0) > _PROGRESS_S:
                    self._shown_at[name] = time.monotonic()
                    _progress.info("Loading %s: %d%% of %s", name, 100 * share, size(planned.weights_bytes))
