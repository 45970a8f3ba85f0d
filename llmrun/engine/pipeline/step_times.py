"""Keeps the measured times of steps by their number of tokens, and estimates those of other sizes."""

import collections
import statistics

from llmrun.types.batch import StepTiming

_KEPT_SAMPLES = 4
_FORGETTING_STEPS = 512  # after these a size that is out of use is forgotten, lest bad luck rule it out for good


class StepTimes:
    """Holds the times of one kind of step. It must have observed one before it is asked.

    With `like`, sizes that haven't been measured lately are taken to compare as they do there. Otherwise nothing is
    forgotten, and they are interpolated.
    """

    def __init__(self, like: "StepTimes | None" = None) -> None:
        self._like = like
        self._samples: dict[int, collections.deque[StepTiming]] = {}
        self._typical: dict[int, StepTiming] = {}
        self._observed_at: dict[int, int] = {}
        self._steps = 0

    def __bool__(self) -> bool:
        return bool(self._typical)

    def observe(self, tokens: int, timing: StepTiming) -> None:
        self._steps += 1
        if tokens not in self._samples:
            self._samples[tokens] = collections.deque(maxlen=_KEPT_SAMPLES)
            if self._like and self:  # a size's first step pays for what happens once, so the estimate counts too
                self._samples[tokens].append(self.estimate(tokens))
        samples = self._samples[tokens]
        samples.append(timing)
        latency_s = statistics.median_low(each.latency_s for each in samples)
        stages = statistics.median_high(each.stages for each in samples)
        self._typical[tokens] = StepTiming(latency_s, latency_s / stages)
        self._observed_at[tokens] = self._steps
        if self._like is not None and self._steps % _FORGETTING_STEPS == 0:
            self._forget()

    def estimate(self, tokens: int) -> StepTiming:
        if tokens in self._typical:
            return self._typical[tokens]
        nearest = min(sorted(self._typical), key=lambda size: max(size / tokens, tokens / size))
        known = self._typical[nearest]
        if self._like:
            latency_s = known.latency_s * self._like._latency_s(tokens) / self._like._latency_s(nearest)
        else:
            latency_s = self._latency_s(tokens)
        return StepTiming(latency_s, latency_s / known.stages)

    def _latency_s(self, tokens: int) -> float:
        """Follows the line between the measured sizes on either side, or beyond them that from a far smaller size."""
        if tokens in self._typical:
            return self._typical[tokens].latency_s
        upper = min((size for size in self._typical if size > tokens), default=max(self._typical))
        upper_s = self._typical[upper].latency_s
        # Two sizes that are close together would give a slope that is all noise.
        most_lower = tokens if tokens < upper else upper // 2
        lower = max((size for size in self._typical if size <= most_lower), default=None)
        if lower is None:
            return float(upper_s * (tokens / upper) ** 0.5)
        slope = (upper_s - self._typical[lower].latency_s) / (upper - lower)
        return upper_s + (tokens - upper) * min(max(0.0, slope), upper_s / upper)

    def _forget(self) -> None:
        for size in [size for size in self._typical if self._steps - self._observed_at[size] >= _FORGETTING_STEPS]:
            del self._samples[size], self._typical[size], self._observed_at[size]
