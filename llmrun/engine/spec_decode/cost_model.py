"""What draft tokens add to a step, as measured on the steps that are run anyway.

It is not linear, and changes with the number of streams and their depth. A machine's speed drifts, so a cost is kept
as a share of the plain steps just before it. A size that was never tried is guessed low, so that it will be.
"""

import bisect
import collections
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

_SAMPLES, _ENOUGH_SAMPLES = 7, 3
_FRESH_STEPS = 6  # for which a plain step's time is trusted
_STALE_STEPS = 128  # after which it is measured again, however well drafts are doing
_FORGETTING_STEPS = 512  # after which a size that is out of use loses a sample, lest bad luck rule it out for good
_MOST_RISE = 1.4  # of the plain steps' time, on one step's word
_FIRST_EXTRA = 0.15  # of one draft token, before any has been tried
_SHALLOW_TOKENS = 256


class BatchShape(NamedTuple):
    streams: int
    depth: int  # a class, which doubles

    @staticmethod
    def of(lengths: list[int]) -> "BatchShape":
        return BatchShape(len(lengths), (sum(lengths) // len(lengths) // _SHALLOW_TOKENS).bit_length())


@dataclass
class _Table:
    plain_s: float
    plain_at: int
    samples: dict[int, collections.deque[float]] = field(default_factory=dict)  # by the number of draft tokens
    used: set[int] = field(default_factory=set)
    extras: dict[int, float] = field(default_factory=dict)  # worked out from the samples

    def guess(self, count: int) -> float | None:
        """From the other sizes."""
        if not (sizes := sorted(each for each in self.samples if each != count)):
            return None
        at = bisect.bisect(sizes, count)
        low, below = (sizes[at - 1], statistics.median_low(self.samples[sizes[at - 1]])) if at else (0, 0.0)
        if at == len(sizes):
            return float(below * (count / low) ** 0.5)
        above = statistics.median_low(self.samples[sizes[at]])
        return min(above, below + (above - below) * (count - low) / (sizes[at] - low))


class StepCostModel:
    def __init__(self) -> None:
        self._tables: dict[BatchShape, _Table] = {}
        self._steps = 0
        self._last: tuple[int, int] | None = None  # the last step's streams and draft tokens
        self._returns = collections.deque([0.0], _SAMPLES)
        self.return_extra = 0.0  # of the plain step after a draft, which over RPC sends its graph again

    def plain_s(self, crowd: BatchShape) -> float | None:
        """None if plain steps must be timed first."""
        table = self._tables.get(crowd)
        return table.plain_s if table and self._steps - table.plain_at < _STALE_STEPS else None

    def extra(self, crowd: BatchShape, count: int) -> float:
        """Of that many draft tokens, in plain steps. The crowd must have a `plain_s`."""
        table = self._tables[crowd]
        if count not in table.extras:
            # A size's first step pays for what happens once, so a guess has a vote too.
            guess = table.guess(count)
            guess = self._from_elsewhere(crowd, count) if guess is None else guess
            table.extras[count] = statistics.median_low([guess, *table.samples.get(count, ())])
        return table.extras[count]

    def interrupt(self) -> None:
        """A step had a prompt in it."""
        self._last = None

    def observe(self, crowd: BatchShape, count: int, seconds: float) -> None:
        last, self._last = self._last, (crowd.streams, count)
        self._steps += 1
        if self._steps % _FORGETTING_STEPS == 0:
            self._forget()
        if not (table := self._tables.get(crowd)):
            if not count:
                self._tables[crowd] = _Table(seconds, -_STALE_STEPS)
            return
        is_fresh = self._steps - table.plain_at <= _FRESH_STEPS
        if count:
            table.used.add(count)
            if is_fresh or len(table.samples.get(count, ())) < _ENOUGH_SAMPLES:
                samples = table.samples.setdefault(count, collections.deque(maxlen=_SAMPLES))
                samples.append(max(0, seconds / table.plain_s - 1))
                table.extras.clear()
            else:
                table.plain_s += 0.3 * (seconds / (1 + self.extra(crowd, count)) - table.plain_s)
        elif last == self._last:
            # Noise only ever adds time, and a plain step that seems slow would make every draft seem free.
            usual = is_fresh and seconds * _MOST_RISE > table.plain_s
            table.plain_s += (0.3 if usual else 1) * (min(seconds, table.plain_s * _MOST_RISE) - table.plain_s)
            table.plain_at = self._steps
        elif last and last[1] and table.plain_at >= 0:
            self._returns.append(max(0, seconds / table.plain_s - 1))
            self.return_extra = statistics.median_low(self._returns)
        else:  # the first after a change of shape is slow, if anything
            table.plain_s = min(table.plain_s, seconds)

    def _from_elsewhere(self, crowd: BatchShape, count: int) -> float:
        """The same seconds as in the most alike crowd that has tried any."""
        tried = [each for each, table in self._tables.items() if table.samples and each != crowd]
        if not tried:
            return float(_FIRST_EXTRA * count**0.75)
        near = min(tried, key=lambda each: (abs(each.streams - crowd.streams), abs(each.depth - crowd.depth)))
        table = self._tables[near]
        extra = statistics.median_low(table.samples[count]) if count in table.samples else table.guess(count) or 0
        return extra * table.plain_s / self._tables[crowd].plain_s

    def _forget(self) -> None:
        self._returns.append(0)
        self.return_extra = statistics.median_low(self._returns)
        for table in self._tables.values():
            for count in table.samples.keys() - table.used:
                table.samples[count].popleft()
                if not table.samples[count]:
                    del table.samples[count]
            table.used.clear()
            table.extras.clear()
