"""What the decode thread is doing, and how long that may take at the very most, going by the steps so far."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from llmrun.types.batch import Span

STEP_GRACE_S = 8.0
OTHER_WORK_S = 30.0  # without a byte to or from a worker

_SAFETY = 3
_SHALLOW_TOKENS = 512  # the rest of a token's work counts as attention over that many
_UNDER_WAY_STEPS = 4


class _Work(NamedTuple):
    tokens: int = 0
    attention: int = 0
    seconds: float = 0

    def plus(self, other: "_Work") -> "_Work":
        return _Work(self.tokens + other.tokens, self.attention + other.attention, self.seconds + other.seconds)


class StepDeadline:
    """The decode thread tells it, and any thread may ask."""

    def __init__(self) -> None:
        self.serial = 0  # changes with every change of duty
        self._other_s = math.inf
        self._spans: Sequence[Span] = ()
        self._seen: dict[int, _Work] = {}  # the latest of each size
        # A step without logits may return before the workers have done it, and a later one then waits for both.
        self._under_way = collections.deque[_Work](maxlen=_UNDER_WAY_STEPS)

    def rest(self) -> None:
        self.work(math.inf)

    def work(self, most_s: float = OTHER_WORK_S) -> None:
        self._spans, self._other_s = (), most_s
        self.serial += 1

    def begin_step(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self.serial += 1

    def end_step(self, seconds: float) -> None:
        self.observe(self._spans, seconds)
        self.work()

    def observe(self, spans: Sequence[Span], seconds: float) -> None:
        work = _work_of(spans, seconds)
        if any(span.outputs for span in spans):
            while self._under_way:
                work = work.plus(self._under_way.pop())
            self._seen[work.tokens.bit_length()] = work
        else:
            self._under_way.append(work)

    @property
    def is_stepping(self) -> bool:
        return bool(self._spans)

    @property
    def deadline_s(self) -> float:
        """A step that is n times another's size, in tokens and in attention, takes at most n times as long."""
        if not (spans := self._spans):
            return self._other_s
        work = _work_of(spans)
        for each in list(self._under_way):
            work = work.plus(each)
        bounds = (
            each.seconds * max(1, work.tokens / each.tokens, work.attention / each.attention)
            for each in list(self._seen.values())
        )
        return STEP_GRACE_S + _SAFETY * min(bounds, default=OTHER_WORK_S)


def _work_of(spans: Sequence[Span], seconds: float = 0) -> _Work:
    attention = sum(len(span.inputs) * (_SHALLOW_TOKENS + span.start + len(span.inputs)) for span in spans)
    return _Work(sum(len(span.inputs) for span in spans), attention, seconds)
