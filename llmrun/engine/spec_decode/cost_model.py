"""Estimates what draft tokens add to a step's time, from the steps that are run anyway.

The cost is not linear, and changes with the number of streams and their depth. A machine's speed drifts, so a cost is
kept as a share of the plain steps just before it, which are those without drafts. A size that was never tried is
guessed low, and old samples are forgotten, so a few losing steps are spent on finding out.
"""

import bisect
import collections
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_SAMPLES = 7
_ENOUGH_SAMPLES = 3
_FRESH_STEPS = 6  # a plain step's time is trusted for these
_STALE_STEPS = 128  # after these it is measured again, however well drafts are doing
_FORGETTING_STEPS = 512  # after these a size that is out of use loses a sample, lest bad luck rule it out for good
_MOST_RISE = 1.4  # the factor by which one step may raise the plain steps' time
_SMOOTHING = 0.3  # the weight of one step in the plain steps' time
_FIRST_EXTRA = 0.15  # of one draft token, before any has been tried
_ATTENTION_SHARE = 0.5  # it is nearly 1 on a CPU, and nearly 0 on a GPU
_SHALLOW_TOKENS = 256


class BatchShape(NamedTuple):
    """A class of steps whose costs are alike."""

    streams: int
    depth: int  # 0 for a mean length below 256 tokens, and one more for each doubling

    @staticmethod
    def of(lengths: list[int]) -> "BatchShape":
        mean_length = sum(lengths) // len(lengths)
        return BatchShape(len(lengths), (mean_length // _SHALLOW_TOKENS).bit_length())


@dataclass
class _Costs:
    """Holds what is known of one batch shape. An extra is the time that draft tokens add, in plain steps."""

    plain_s: float
    plain_measured_at: int  # the number of that step
    # These three go by the number of draft tokens.
    samples: dict[int, collections.deque[float]] = field(default_factory=dict)
    recently_used: set[int] = field(default_factory=set)
    cached_extras: dict[int, float] = field(default_factory=dict)

    def interpolate(self, count: int) -> float | None:
        """Guesses the extra of that many draft tokens from the samples of other counts, if there are any."""
        counts = sorted(each for each in self.samples if each != count)
        if not counts:
            return None
        index = bisect.bisect(counts, count)
        lower = counts[index - 1] if index else 0
        lower_extra = statistics.median_low(self.samples[lower]) if lower else 0.0
        if index == len(counts):
            return float(lower_extra * (count / lower) ** 0.5)
        upper = counts[index]
        upper_extra = statistics.median_low(self.samples[upper])
        return min(upper_extra, lower_extra + (upper_extra - lower_extra) * (count - lower) / (upper - lower))

    def extra_of(self, seconds: float) -> float:
        """Returns the extra of a step that took that long."""
        return max(0, seconds / self.plain_s - 1)


class StepCostModel:
    """Keeps the costs of each batch shape. It must be told of every step, by `observe` or by `interrupt`."""

    def __init__(self) -> None:
        self._costs: dict[BatchShape, _Costs] = {}
        self._steps = 0
        self._last_streams = 0  # 0 after a step with a prompt
        self.last_draft_tokens = 0
        # The first plain step after a draft has an extra too, since over RPC it sends its graph again.
        self._return_samples = collections.deque([0.0], _MOST_SAMPLES)
        self.after_draft_extra = 0.0

    def plain_s(self, shape: BatchShape) -> float | None:
        """Returns the time of a plain step, or None if plain steps must be timed first."""
        costs = self._costs.get(shape)
        if costs and self._steps - costs.plain_measured_at < _STALE_STEPS:
            return costs.plain_s
        return None

    def extra(self, shape: BatchShape, count: int) -> float:
        """Returns what that many draft tokens add, in plain steps. The shape must have a `plain_s`."""
        costs = self._costs[shape]
        if count not in costs.cached_extras:
            guess = costs.interpolate(count)
            if guess is None:
                guess = self._guess_from_other_shapes(shape, count)
            # A size's first step pays for what happens once, so the guess counts as a sample too.
            costs.cached_extras[count] = statistics.median_low([guess, *costs.samples.get(count, ())])
        return costs.cached_extras[count]

    def interrupt(self) -> None:
        """Notes a step with a prompt in it."""
        self._last_streams = 0
        self.last_draft_tokens = 0

    def observe(self, shape: BatchShape, draft_tokens: int, seconds: float) -> None:
        """Learns from a step that had only streams."""
        self._steps += 1
        if self._steps % _FORGETTING_STEPS == 0:
            self._forget()
        if shape not in self._costs:
            if not draft_tokens:  # a shape's first step is slow, so it counts as stale at once
                self._costs[shape] = _Costs(seconds, plain_measured_at=-_STALE_STEPS)
        elif draft_tokens:
            self._observe_draft(shape, draft_tokens, seconds)
        else:
            self._observe_plain(shape, seconds)
        self._last_streams = shape.streams
        self.last_draft_tokens = draft_tokens

    def _observe_draft(self, shape: BatchShape, count: int, seconds: float) -> None:
        costs = self._costs[shape]
        costs.recently_used.add(count)
        if self._is_fresh(costs) or len(costs.samples.get(count, ())) < _ENOUGH_SAMPLES:
            samples = costs.samples.setdefault(count, collections.deque(maxlen=_MOST_SAMPLES))
            samples.append(costs.extra_of(seconds))
            costs.cached_extras.clear()
        else:  # the extra is better known than the plain steps' time, so the step tells how that has drifted
            implied_plain_s = seconds / (1 + self.extra(shape, count))
            costs.plain_s += _SMOOTHING * (implied_plain_s - costs.plain_s)

    def _observe_plain(self, shape: BatchShape, seconds: float) -> None:
        costs = self._costs[shape]
        if self._last_streams == shape.streams and not self.last_draft_tokens:
            # Noise only ever adds time, and a plain step that seems slow would make every draft seem free.
            is_usual = self._is_fresh(costs) and seconds * _MOST_RISE > costs.plain_s
            weight = _SMOOTHING if is_usual else 1
            costs.plain_s += weight * (min(seconds, costs.plain_s * _MOST_RISE) - costs.plain_s)
            costs.plain_measured_at = self._steps
        elif self.last_draft_tokens and costs.plain_measured_at >= 0:
            self._add_return_sample(costs.extra_of(seconds))
        else:  # the first step after a change of shape is slow, if anything
            costs.plain_s = min(costs.plain_s, seconds)

    def _is_fresh(self, costs: _Costs) -> bool:
        return self._steps - costs.plain_measured_at <= _FRESH_STEPS

    def _guess_from_other_shapes(self, shape: BatchShape, count: int) -> float:
        """Assumes that the draft takes the same seconds as in the most alike shape that has tried any.

        Where this one is deeper, each draft token also takes a part of what that adds to a plain step's attention.
        """
        tried = [each for each, costs in self._costs.items() if costs.samples and each != shape]
        if not tried:
            return float(_FIRST_EXTRA * count**0.75)
        nearest = min(tried, key=lambda each: (abs(each.streams - shape.streams), abs(each.depth - shape.depth)))
        costs = self._costs[nearest]
        samples = costs.samples.get(count)
        extra = statistics.median_low(samples) if samples else costs.interpolate(count)
        plain_s = self._costs[shape].plain_s
        seconds = (extra or 0) * costs.plain_s
        if nearest.streams == shape.streams and nearest.depth < shape.depth:
            seconds += count * _ATTENTION_SHARE * max(0, plain_s - costs.plain_s) / shape.streams
        return seconds / plain_s

    def _add_return_sample(self, extra: float) -> None:
        self._return_samples.append(extra)
        self.after_draft_extra = statistics.median_low(self._return_samples)

    def _forget(self) -> None:
        self._add_return_sample(0)
        for costs in self._costs.values():
            for count in costs.samples.keys() - costs.recently_used:
                costs.samples[count].popleft()
                if not costs.samples[count]:
                    del costs.samples[count]
            costs.recently_used.clear()
            costs.cached_extras.clear()
