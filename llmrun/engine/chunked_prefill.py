"""Divides a step's token budget between prompts, which are read in chunks, and the streams that run beside them.

A stream is a request that lacks one token. A prompt is a request that lacks more.
"""

import math
from collections.abc import Mapping, Sequence

from llmrun.engine.request import Request


def divide_budget(
    streams: Sequence[Request], prompts: Mapping[Request, int], budget: int, shared_budget: int, is_alone: bool
) -> dict[Request, int]:
    """Returns how many tokens of each request a step computes. Requests that get none are left out.

    `prompts` has at least one entry, oldest first, with the most tokens that each may get. `budget` is the most that
    a step can hold, and `shared_budget` the most for which it may keep several requests waiting. `is_alone` says
    that no other request is running, not even in a step in flight.
    """
    if is_alone:
        # A lone prompt has its odd-sized chunk first. Over RPC, a step of a new size may wait for every worker to
        # answer a question about it, which in any later chunk would keep the workers from overlapping.
        return {request: tokens % budget or budget for request, tokens in prompts.items()}

    # Requests that came together start together. Spread out, they would end so too, in many part-filled steps.
    all_fit = sum(prompts.values()) + len(streams) <= budget
    if all_fit and not any(request.is_streaming for request in streams):
        return {**dict.fromkeys(streams, 1), **prompts}

    # Streams go first, but leave the prompts at least half of the step.
    prompt_budget = max(shared_budget - len(streams), shared_budget // 2)
    counts = dict.fromkeys(streams[: budget - prompt_budget], 1)
    return counts | _divide_among_prompts(prompts, prompt_budget)


def _divide_among_prompts(prompts: Mapping[Request, int], budget: int) -> dict[Request, int]:
    """The oldest prompt is sure of half of the budget, and yields the rest to prompts under half its length."""
    oldest = next(iter(prompts))

    def weighted_length(request: Request) -> int:
        return prompts[request] if request is oldest else 2 * prompts[request]

    counts = {}
    left = budget
    reserved = min(prompts[oldest], math.ceil(budget / 2))
    for request in sorted(prompts, key=weighted_length):
        if request is oldest:
            reserved = 0
        count = min(prompts[request], left - reserved)
        if count:
            counts[request] = count
            left -= count
    return counts
