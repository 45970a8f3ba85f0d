"""Moves a model to a better plan when a worker has come back, or has come up."""

import contextlib
import logging
import time

from llmrun.errors import AbsentWorkerError, Error
from llmrun.planning.search.eviction import resident
from llmrun.runtime.lifecycle.controls import Controls
from llmrun.runtime.planner_client import Neighbours
from llmrun.runtime.supervisor import Supervisor

POLL_S = 3.0
IDLE_S = 5.0
_SPARES_S = 15.0
# A worker must have answered for that long, and twice as long for each further time that it was lost in an hour.
STEADY_S, _MOST_STEADY_S = 6.0, 600.0

_log = logging.getLogger("llmrun")


class Homecoming:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._up_since: dict[str, float] = {}
        self._spares_seen_at = time.monotonic()
        self._weighed: set[str] = set()  # since they came up

    def watch(self) -> None:
        """Until the model is closed."""
        while not self._supervisor.closed:
            time.sleep(POLL_S)
            # A request has just come or a worker gone; or the interpreter is ending, and starts no more threads.
            with contextlib.suppress(Error, OSError, RuntimeError):
                self.look()

    def look(self) -> None:
        supervisor, loads = self._supervisor, self._supervisor.model_spec.loads
        if supervisor.state == "stopped" and isinstance(error := supervisor.error, AbsentWorkerError):
            if loads.has_begun and loads.registry.answering(error.absent):
                supervisor.load()
            return
        if supervisor.state != "ready":
            self._up_since, self._weighed = {}, set()
            return
        if (ready := supervisor.last_ready) and time.monotonic() - self._spares_seen_at > _SPARES_S:
            self._spares_seen_at = time.monotonic()
            loads.registry.answering(loads.registry.spares(ready.plan.recipe.workers))  # for /status
        up, now = loads.registry.answering(loads.missing()), time.monotonic()
        self._up_since = {name: self._up_since.get(name, now) for name in up}
        self._weighed.intersection_update(up)
        steady = {name for name in up if now - self._up_since[name] >= self._steady_s(name)}
        if steady - self._weighed and self._is_idle():
            self._move_if_better(steady - self._weighed)
            self._weighed |= steady

    def _steady_s(self, name: str) -> float:
        losses = self._supervisor.model_spec.loads.registry.losses(name)
        return min(_MOST_STEADY_S, STEADY_S * 2.0 ** min(max(0, losses - 1), 16))

    def _is_idle(self) -> bool:
        """And not one whose memory a person has just taken back."""
        supervisor = self._supervisor
        is_resting = supervisor.requests or supervisor.pause or supervisor.is_emptied
        return not is_resting and time.monotonic() - supervisor.last_used >= IDLE_S

    def _move_if_better(self, names: set[str]) -> None:
        """The planner takes a worker only where it saves time, or where the user's own placement has it."""
        supervisor = self._supervisor
        ready = supervisor.last_ready
        assert ready
        plan = supervisor.model_spec.loads.plan(Neighbours(leaving=[resident(ready.plan, False, False, 0)]))
        if used := names.intersection(plan.recipe.workers):
            with Controls(supervisor).quiet(0):
                if supervisor.state == "ready" and supervisor.last_ready is ready and not supervisor.pause:
                    _log.warning("%s can be used now, so %s moves.", " and ".join(sorted(used)), supervisor.name)
                    supervisor.restart()
