"""This module carries out what a worker's owner asks of it: a pause, a new limit, its status, or an empty cache."""

import math
import time
from collections.abc import Callable

from llmrun.cluster.wire import messages
from llmrun.cluster.wire.weight_cache import WeightCache
from llmrun.cluster.worker.memory_budget import MemoryBudget
from llmrun.cluster.worker.session import Session
from llmrun.config.units import long_duration, size
from llmrun.errors import HandOverError, WorkerError


class OwnerControls:
    """Holds whether the worker is paused. Any thread may call it. `sessions` returns the open ones, oldest first.

    A pause and a limit last only as long as the worker's process.
    """

    def __init__(
        self,
        budget: MemoryBudget,
        cache: WeightCache,
        sessions: Callable[[], list[Session]],
        say: Callable[[str], None],
    ) -> None:
        self._budget = budget
        self._cache = cache
        self._sessions = sessions
        self._say = say
        self._paused_until: float | None = None  # on the wall clock, so that a time in which the machine sleeps counts

    def answer(self, request: messages.Message) -> messages.Message:
        """Carries out a request, and returns the status. Memory that it takes back is free by then."""
        match request.get("op"):
            case "pause":
                self._pause(request.get("seconds") or math.inf)
            case "resume":
                self._resume()
            case "limit":
                limit_bytes = request.get("limit_bytes")
                self._limit(math.inf if limit_bytes is None else limit_bytes)
            case "clear_cache":
                self._cache.clear()
            case "status":
                pass
            case _:
                raise WorkerError("knows no such request")
        return self._status()

    def check_not_paused(self) -> None:
        """Raises HandOverError during a pause, with the rest of a sentence about the worker."""
        if self._pause_left_s > 0:
            raise HandOverError(self._pause_words)

    def end_pause_if_due(self) -> None:
        if self._pause_left_s <= 0:
            self._resume()

    def held_by_device(self, session: Session) -> dict[str, int]:
        held = {device.name: session.memory.held_bytes(index) for index, device in enumerate(self._budget.devices)}
        return {name: count for name, count in held.items() if count}

    @property
    def limit_bytes(self) -> float | None:
        return None if self._budget.cap_bytes == math.inf else self._budget.cap_bytes

    @property
    def _pause_left_s(self) -> float:
        return max(0, (self._paused_until or 0) - time.time())

    @property
    def _pause_words(self) -> str:
        left_s = self._pause_left_s
        return "is paused by its owner" + ("" if left_s == math.inf else f", for another {long_duration(left_s)}")

    def _pause(self, seconds: float) -> None:
        self._paused_until = time.time() + seconds
        self._say(f"This worker {self._pause_words}.")
        _hand_over(self._sessions(), f"it {self._pause_words}")

    def _resume(self) -> None:
        if self._paused_until is not None:
            self._paused_until = None
            self._say("The pause is over.")

    def _limit(self, limit_bytes: float) -> None:
        """Sets the cap, and hands over the sessions that don't fit it. The oldest have the first claim."""
        self._budget.cap_bytes = limit_bytes
        self._say("There is no limit now." if limit_bytes == math.inf else f"The limit is now {size(limit_bytes)}.")
        left_bytes = limit_bytes
        leaving = []
        for session in self._sessions():
            held_bytes = session.memory.held_bytes()
            if held_bytes > left_bytes:
                leaving.append(session)
            else:
                left_bytes -= held_bytes
        if leaving:
            _hand_over(leaving, f"its owner has limited it to {size(limit_bytes)}")

    def _status(self) -> messages.Message:
        left_s = self._pause_left_s
        holdings = [
            {"client": session.client.name, "model": session.purpose, "held_bytes": held_bytes}
            for session in self._sessions()
            if (held_bytes := self.held_by_device(session))
        ]
        return {
            "state": "paused" if left_s else "lending",
            "pause_left_s": left_s if 0 < left_s < math.inf else None,
            "limit_bytes": self.limit_bytes,
            "devices": [device.name for device in self._budget.devices],
            "holdings": holdings,
        }


def _hand_over(sessions: list[Session], cause: str) -> None:
    for session in sessions:
        session.hand_over(cause)
    for session in sessions:
        session.wait_until_handed_over()
