"""Sends the events of quick steps together.

Each message wakes two threads of the parent and then a client. While llama.cpp uses every core, that stalls all its
threads at their next barrier, and costs several times more than sampling does.
"""

import time
from collections.abc import Callable

from llmrun.engine.protocol import Event

Emit = Callable[[list[tuple[int, Event]]], None]

MAX_DELAY_S = 0.05  # twenty updates a second still read as a steady stream


class OutputBuffer:
    """Holds events back for up to MAX_DELAY_S, and keeps their order. Only the decode thread calls it."""

    def __init__(self, emit: Emit, clock: Callable[[], float] = time.monotonic) -> None:
        self._emit = emit
        self._clock = clock
        self._held: list[tuple[int, Event]] = []
        self._held_since = 0.0
        self._last_step_at = 0.0

    def add(self, events: list[tuple[int, Event]]) -> None:
        """Takes a step's events. They wait only if another step like this one would end in time."""
        now = self._clock()
        step_s = now - self._last_step_at
        self._last_step_at = now
        if not self._held:
            self._held_since = now
        self._held += events
        if now + step_s - self._held_since > MAX_DELAY_S:
            self.flush()

    @property
    def time_left_s(self) -> float:
        """Returns for how long the events that are held may still wait."""
        return max(0, self._held_since + MAX_DELAY_S - self._clock()) if self._held else 0

    def flush(self) -> None:
        if self._held:
            events = self._held
            self._held = []
            self._emit(events)
