"""One engine's life, from its planning on."""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from llmrun.engine.protocol import Ready
from llmrun.errors import AbsentWorkerError, Error
from llmrun.runtime.loading.engine_client import EngineClient
from llmrun.runtime.model_spec import ModelSpec
from llmrun.runtime.planner_client import Neighbours

DEFAULT_WORKER_WAIT_S = 60.0

_FULL_WAITS = 3  # for a worker that comes back and goes again during one load

_log = logging.getLogger("llmrun")


@dataclass(eq=False)
class Run:
    model_spec: ModelSpec
    cause: Error | None = None  # of the last engine's end, if this one takes over from it
    ready: Future[Ready] = field(default_factory=Future)
    engine: EngineClient | None = None
    is_waiting: bool = False
    ready_at: float = 0

    @property
    def state(self) -> str:
        if self.ready.done():
            return "ready"
        return "waiting" if self.is_waiting else "recovering" if self.cause else "loading"

    def start(
        self,
        name: str,
        turn: Callable[[], contextlib.AbstractContextManager[Neighbours]],
        adopt: Callable[[EngineClient | None], None],
        on_ready: Callable[[EngineClient, Ready], None],
    ) -> EngineClient:
        """If a model that has run fits only with a worker that is away, it waits for that, and others may load."""
        loads, wait_s, deadline, waits = self.model_spec.loads, self.model_spec.options.worker_wait, 0.0, 0
        wait_s = DEFAULT_WORKER_WAIT_S if wait_s is None else wait_s
        while True:
            try:
                with turn() as neighbours:
                    engine, ready = loads.start(neighbours, adopt, name)
                    on_ready(engine, ready)
                    return engine
            except AbsentWorkerError as error:
                if not (loads.has_begun and wait_s):
                    raise
                names, self.cause, self.is_waiting = " or ".join(error.absent), error, True
                if (waits := waits + 1) <= _FULL_WAITS:
                    deadline = time.monotonic() + wait_s
                    _log.warning("%s doesn't fit without %s, and waits for up to %g seconds.", name, names, wait_s)
                if not loads.registry.wait_for_any(error.absent, deadline, lambda: adopt(None)):
                    waited = f"{name} waited {wait_s:g} seconds for {names} (--worker-wait). Start it again."
                    raise AbsentWorkerError(f"{waited} {error}", error.absent) from None
                self.is_waiting = False
