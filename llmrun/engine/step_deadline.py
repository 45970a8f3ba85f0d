"""Tracks what the decode thread is doing, and how long that may take at the very most, going by the steps so far."""

import collections
import math
from typing import NamedTuple

from llmrun.types.batch import Batch

STEP_GRACE_S = 8.0  # added to every step's deadline
OTHER_WORK_S = 30.0  # for work other than a step, without a byte to or from a worker

_SAFETY_FACTOR = 3
_SHALLOW_TOKENS = 512  # a token's work outside attention is counted as attending to this many tokens
_MOST_UNAWAITED_STEPS = 4


class _Work(NamedTuple):
    """The size of one or more steps, and the time that they took."""

    tokens: int
    attention: int  # pairs of tokens
    seconds: float

    def plus(self, other: "_Work") -> "_Work":
        return _Work(self.tokens + other.tokens, self.attention + other.attention, self.seconds + other.seconds)


class StepDeadline:
    """The decode thread tells it what it begins and ends, and the watchdog's thread reads it, without a lock."""

    def __init__(self) -> None:
        self.serial = 0  # grows whenever the decode thread turns to something else
        self._other_work_s = math.inf
        self._batch: Batch = ()  # of the step in flight
        self._latest_by_size: dict[int, _Work] = {}  # by the bit length of their tokens
        # A step without logits may return before the workers have done it, and a later one then waits for both.
        self._unawaited = collections.deque[_Work](maxlen=_MOST_UNAWAITED_STEPS)

    def rest(self) -> None:
        """Notes that the thread waits for a command, which may take for ever."""
        self.work(math.inf)

    def work(self, most_s: float = OTHER_WORK_S) -> None:
        """Notes that the thread does something other than a step."""
        self._batch = ()
        self._other_work_s = most_s
        self.serial += 1

    def begin_step(self, batch: Batch) -> None:
        self._batch = batch
        self.serial += 1

    def end_step(self, seconds: float) -> None:
        self.observe(self._batch, seconds)
        self.work()

    def observe(self, batch: Batch, seconds: float) -> None:
        """Learns how long a step took."""
        work = _work_of(batch, seconds)
        if any(span.outputs for span in batch):
            while self._unawaited:
                work = work.plus(self._unawaited.pop())
            self._latest_by_size[work.tokens.bit_length()] = work
        else:
            self._unawaited.append(work)

    @property
    def is_stepping(self) -> bool:
        return bool(self._batch)

    @property
    def deadline_s(self) -> float:
        """A step that is n times another's size, in tokens and in attention, takes at most n times as long."""
        batch = self._batch
        unawaited = list(self._unawaited)  # a copy, since the decode thread may change the original
        if not (batch or unawaited):
            return self._other_work_s
        work = _work_of(batch, seconds=0)
        for step in unawaited:
            work = work.plus(step)
        bounds = (
            seen.seconds * max(1, work.tokens / seen.tokens, work.attention / seen.attention)
            for seen in list(self._latest_by_size.values())
        )
        # Other work, such as copying a checkpoint, may first have to wait for the unawaited steps.
        grace_s = STEP_GRACE_S if batch else self._other_work_s
        return grace_s + _SAFETY_FACTOR * min(bounds, default=OTHER_WORK_S)


def _work_of(batch: Batch, seconds: float) -> _Work:
    tokens = 0
    attention = 0
    for span in batch:
        length = len(span.inputs)
        tokens += length
        attention += length * (_SHALLOW_TOKENS + span.start + length)
    return _Work(tokens, attention, seconds)
