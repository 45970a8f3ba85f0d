"""The memory and workers that a pool's models share. They load one at a time, and each makes room for itself."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator

from llmrun.errors import Error
from llmrun.placement.eviction import Resident, resident, victims
from llmrun.runtime.controls import Controls
from llmrun.runtime.loads import Loads, Neighbours
from llmrun.runtime.supervisor import Supervisor

_log = logging.getLogger("llmrun")


class Room:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_pinned: dict[Supervisor, bool] = {}

    def add(self, supervisor: Supervisor, pinned: bool) -> None:
        self._is_pinned[supervisor] = pinned

    @contextlib.contextmanager
    def turn(self, newcomer: Supervisor, loads: Loads) -> Iterator[Neighbours]:
        """The newcomer is placed as well as it would be with only the pinned models there."""
        with self._lock:
            newcomer.check_open()
            present = self._present()
            if movable := [each for each, owner in present.items() if not self._is_pinned[owner]]:
                plan = loads.plan(Neighbours([each for each in present if each not in movable], movable))
                for victim in victims(plan, movable):
                    with contextlib.suppress(Error):  # it has been closed or reloaded meanwhile
                        Controls(present[victim]).unload(math.inf)
                    _log.info("%s is unloaded, to make room for %s.", present[victim].name, newcomer.name)
            yield Neighbours(list(self._present()))

    def _present(self) -> dict[Resident, Supervisor]:
        return {
            resident(ready.plan, each.is_emptied, bool(each.requests), each.last_used): each
            for each in list(self._is_pinned)
            if each.state == "ready" and (ready := each.last_ready)
        }
