"""Chooses how one user's drafts go through a pipeline: the tokens in a step, and the steps in flight.

A chain starts with the request's last token and some guesses. Each later step has only guesses, and enters the first
worker while the others still check the steps before it. The first wrong guess ends the chain, and the next starts.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llmrun.engine.pipeline.policy import MAX_DEPTH
from llmrun.types.batch import StepTiming

LEAST_GAIN = 1.03  # a margin for what the estimates miss


class Chain(NamedTuple):
    step_tokens: int
    depth: int


def best_chain(
    chances: Sequence[float],
    sizes: Iterable[int],
    timing_of: Callable[[int], StepTiming],
    drafting_s: Callable[[int], float],
) -> Chain:
    """Returns the chain that writes the most tokens a second. Of those that are nearly equal, the smaller wins.

    `chances` has, for each guess, the chance that it and all before it are right. `sizes` are in ascending order.
    """
    best = Chain(1, 1)
    best_rate = 0.0
    for size in sizes:
        timing = timing_of(size)
        first_drafting_s = drafting_s(size - 1) if size > 1 else 0
        rates = {1: (1 + sum(chances[: size - 1])) / (first_drafting_s + timing.latency_s)}
        later_steps = sum(chances[size - 1 :: size])  # each is of use if all guesses up to its first are right
        for depth in sorted({math.floor(timing.stages), math.ceil(timing.stages)}):
            if 1 < depth <= MAX_DEPTH:
                cycle_s = timing.cycle_s(depth)
                later_step_s = max(cycle_s / depth, drafting_s(size))
                rates[depth] = (1 + sum(chances)) / (first_drafting_s + cycle_s + later_steps * later_step_s)
        for depth, rate in rates.items():
            if rate > LEAST_GAIN * best_rate:
                best = Chain(size, depth)
                best_rate = rate
    return best
