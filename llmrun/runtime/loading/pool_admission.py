"""The memory and workers that a pool's models share. They load one at a time, and each makes room for itself."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator

from llmrun.errors import BusyError
from llmrun.planning.search.eviction import Resident, resident, victims
from llmrun.runtime.lifecycle.controls import Controls
from llmrun.runtime.loading.loader import Loader
from llmrun.runtime.planner_client import Neighbours
from llmrun.runtime.supervisor import Supervisor

_log = logging.getLogger("llmrun")


class Room:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_pinned: dict[Supervisor, bool] = {}

    def add(self, supervisor: Supervisor, pinned: bool) -> None:
        self._is_pinned[supervisor] = pinned

    @contextlib.contextmanager
    def turn(self, newcomer: Supervisor, loads: Loader) -> Iterator[Neighbours]:
        """The newcomer is placed as well as it would be with only the pinned models there."""
        with contextlib.ExitStack() as held:
            while True:
                with self._lock:
                    if not (busy := self._make_room(newcomer, loads)):
                        held.close()
                        yield Neighbours(list(self._present()))
                        return
                for each in busy:  # meanwhile, models that need no room can load
                    held.enter_context(Controls(each).quiet(math.inf))

    def _make_room(self, newcomer: Supervisor, loads: Loader) -> list[Supervisor]:
        """Returns those that must go but are busy."""
        newcomer.check_open()
        present, busy = self._present(), []
        if movable := [each for each, owner in present.items() if not self._is_pinned[owner]]:
            plan = loads.plan(Neighbours([each for each in present if each not in movable], movable))
            for victim in map(present.__getitem__, victims(plan, movable)):
                try:
                    Controls(victim).unload(0)
                    _log.info("%s is unloaded, to make room for %s.", victim.name, newcomer.name)
                except BusyError:
                    busy.append(victim)
        return busy

    def _present(self) -> dict[Resident, Supervisor]:
        present = {
            resident(ready.plan, each.is_emptied, bool(each.requests), each.last_used): each
            for each in list(self._is_pinned)
            if each.state == "ready" and (ready := each.last_ready)
        }
        for each in list(self._is_pinned):
            each.stop_detached()
        return present
