"""Evens out the stages for decoding, where a worker holds the output layer.

The search balances a prompt's work and decoding together. That leaves near ties, in which the last stage, with the
output layer, may be much the slowest while users only decode.
"""

from collections.abc import Iterator
from dataclasses import replace

from llmrun.planning.search.placement import Placement
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.setup_search import holds

_MOST_SLOWDOWN = 1.01  # of the time that the search minimises, which is less than timings can tell apart


def with_lighter_last_stage(costs: Costs, placement: Placement) -> Placement:
    """Returns the placement with blocks moved off its last stage, while that quickens overlapped decoding for free."""
    if placement.setup.output:
        return placement
    most_s = costs.in_company_s(placement) * _MOST_SLOWDOWN
    while True:
        moves = [each for each in _moves(placement) if holds(costs, each) and costs.in_company_s(each) <= most_s]
        best = min([placement, *moves], key=costs.decode_pace_s)
        if best is placement:
            return placement
        placement = best


def _moves(placement: Placement) -> Iterator[Placement]:
    """Yields the placements in which an earlier stage has one block more, and the last has one fewer."""
    *earlier, (last, last_count) = placement.stages
    if last_count == 1:
        return
    for taker, _ in earlier:
        stages = [(name, count + (name == taker)) for name, count in earlier]
        yield replace(placement, stages=(*stages, (last, last_count - 1)))
