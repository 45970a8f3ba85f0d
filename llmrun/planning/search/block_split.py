"""Finds the fastest way to split the blocks among devices, by dynamic programming over how many are placed.

In prefill the last device overlaps with those before it, so a turn takes the greater of two sums: one in which the last
device is the bottleneck, and one in which the earlier ones are. Neither decides alone, so each state keeps a Pareto
front: the routes that no other beats in both. A route is a way to place some leading blocks on devices before the last.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from llmrun.planning.search.placement import Candidate, Placement
from llmrun.planning.search.placement_cost import Costs, Floats
from llmrun.planning.search.topology import Node

_EVERY_ORDER_UP_TO = 4  # devices besides the host; more are tried in two likely orders, with any of them left out
_QUICK_ROUTES = 2  # per state: the best in each sum, which is enough for a lower bound
_FULL_ROUTES = 24
_CLEARLY_LESS = 1 - 1e-9  # so that rounding doesn't break a tie
_FRONT_CLEARLY_LESS = 1 - 1e-12


class _Routes(NamedTuple):
    """Arrays that are indexed by route, then by the number of blocks placed. An infinite time marks no route."""

    if_waiting_s: Floats  # their part of a turn if they wait for the last device
    if_awaited_s: Floats  # their part if the last device waits for them
    ends: Any  # with a third index, the node: where its blocks end, or 0 if it has none


def fastest(setups: Iterable[Costs]) -> Candidate | None:
    """Returns the fastest placement in any of these setups, or None if nothing fits. Of equals, the first wins.

    A quick pass bounds each setup's time, and only those that could still win get the full one.
    """
    best: Candidate | None = None
    bounded = []
    for costs in setups:
        lower_bound_s, candidate = _Search(costs, _QUICK_ROUTES).run()
        bounded.append((lower_bound_s, costs))
        best = _better(best, candidate)
    for lower_bound_s, costs in sorted(bounded, key=lambda each: each[0]):
        if best and lower_bound_s < best.total_s * _CLEARLY_LESS:
            _, candidate = _Search(costs, _FULL_ROUTES).run()
            best = _better(best, candidate)
    return best


def _better(best: Candidate | None, other: Candidate | None) -> Candidate | None:
    if best and other:
        return other if other.total_s < best.total_s * _CLEARLY_LESS else best
    return best or other


class _Search:
    """The search in one setup. Nodes go by their index in the cluster, where the host's is 0."""

    def __init__(self, costs: Costs, max_routes: int) -> None:
        self._costs = costs
        self._max_routes = max_routes
        self._nodes = costs.cluster.nodes
        self._block_count = len(costs.sizes.blocks)
        self._states = np.arange(self._block_count + 1)  # every number of blocks that may have been placed
        self._stage_tables: dict[int, tuple[Floats, Floats]] = {}
        self._last_stage_tables: dict[int, tuple[Floats, Floats]] = {}

    def run(self) -> tuple[float, Candidate | None]:
        """Returns a time that no placement beats, and the best placement found."""
        on_host = self._on_host()
        if not np.isfinite(on_host.if_waiting_s).any():
            return np.inf, None
        lower_bound_s = np.inf
        best = None
        host_can_hold_all = np.isfinite(on_host.if_waiting_s[0, -1])
        if self._costs.setup.output and host_can_hold_all:
            placement = self._placement(on_host.ends[0, -1])
            best = Candidate(self._costs.times(placement).total_s, placement)
            lower_bound_s = best.total_s
        for routes, last_index in self._routes_before_last(on_host):
            bound_s, candidate = self._finish(routes, last_index)
            lower_bound_s = min(lower_bound_s, bound_s)
            best = _better(best, candidate)
        return lower_bound_s, best

    def _on_host(self) -> _Routes:
        """Returns the routes over the host alone. It takes leading blocks, since only those get its fastest kernels."""
        costs = self._costs
        host = costs.cluster.host
        ends = self._states
        # An MoE cache serves only blocks on a GPU. The cost model sees no gain in it, and would avoid it.
        takes_blocks = costs.cluster.host_takes_blocks and not costs.sizes.moe_cache_bytes
        allowed = costs.allows(host, 0, ends) & costs.fits(host, 0, ends) & ((ends == 0) | takes_blocks)
        if costs.setup.output not in (None, host.name):
            allowed = allowed & costs.fits(costs.cluster.node(costs.setup.output), 0, 0)
        decode_s = np.where(allowed, costs.workload.reply_tokens * costs.decode_s(host, 0, ends), np.inf)
        ubatch_s = costs.ubatch_s(host, 0, ends)
        awaited_s = decode_s + costs.ubatches * ubatch_s
        waiting_s = decode_s + ubatch_s if costs.cluster.host_overlaps else awaited_s
        route = np.zeros((1, len(ends), len(self._nodes)), np.int16)
        route[0, :, 0] = ends
        return _Routes(waiting_s[None], awaited_s[None], route)

    def _routes_before_last(self, on_host: _Routes) -> Iterator[tuple[_Routes, int]]:
        """Yields sets of routes, each with a node that they don't use and that may so come last."""
        others = range(1, len(self._nodes))
        if len(others) > _EVERY_ORDER_UP_TO:
            for order in self._likely_orders(others):
                routes = on_host
                for index in order:
                    yield routes, index
                    routes = self._merge(routes, self._extend(routes, index))
            return
        within: dict[frozenset[int], _Routes] = {frozenset(): on_host}  # the routes over any of these nodes
        for count in range(1, len(others)):
            for subset in map(frozenset, itertools.combinations(others, count)):
                without = [within[subset - {index}] for index in sorted(subset)]
                extended = [self._extend(within[subset - {index}], index) for index in sorted(subset)]
                within[subset] = self._merge(*without, *extended)
        for index in others:
            yield within[frozenset(others) - {index}], index

    def _likely_orders(self, indexes: Sequence[int]) -> set[tuple[int, ...]]:
        """Returns one order that ends with the fastest worker, and one that ends with the one with most to overlap.

        Local GPUs come first in both, where the blocks with experts in RAM are.
        """
        nodes = self._nodes
        ubatch_s = {index: float(self._costs.ubatch_s(nodes[index], 0, self._block_count)) for index in indexes}
        capacity = {index: int(self._costs.fits(nodes[index], 0, self._states).sum()) for index in indexes}
        return {
            tuple(sorted(indexes, key=lambda index: (nodes[index].remote, -ubatch_s[index]))),
            tuple(sorted(indexes, key=lambda index: (nodes[index].remote, ubatch_s[index] * capacity[index]))),
        }

    def _stage_s(self, node: Node, start: Any, end: Any, *, last: bool) -> tuple[Floats, Floats]:
        """Returns a stage's time for all but prefill, which is infinite if it doesn't fit, and its time per ubatch."""
        costs = self._costs
        allowed = (start < end) & costs.allows(node, start, end, last) & costs.fits(node, start, end, last)
        reply_s = costs.workload.reply_tokens * costs.decode_s(node, start, end) + costs.once_s(node)
        return np.where(allowed, reply_s, np.inf), costs.ubatch_s(node, start, end, last)

    def _extend(self, routes: _Routes, index: int) -> _Routes:
        """Returns the best routes that go on from these with a stage on one more node."""
        if index not in self._stage_tables:
            reply_s, ubatch_s = self._stage_s(self._nodes[index], self._states[:, None], self._states, last=False)
            self._stage_tables[index] = (reply_s + ubatch_s, reply_s + self._costs.ubatches * ubatch_s)
        stage_waiting_s, stage_awaited_s = self._stage_tables[index]  # by the stage's start, then its end
        reached = np.isfinite(routes.if_waiting_s)
        _, starts = reached.nonzero()
        rows, waiting_s, awaited_s = self._pareto_front(
            routes.if_waiting_s[reached][:, None] + stage_waiting_s[starts],
            routes.if_awaited_s[reached][:, None] + stage_awaited_s[starts],
        )
        ends = routes.ends[reached][rows]
        ends[:, :, index] = self._states
        return _Routes(waiting_s, awaited_s, ends)

    def _merge(self, *sets: _Routes) -> _Routes:
        """Returns the best routes of several sets."""
        waiting_s, awaited_s, ends = map(np.concatenate, zip(*sets, strict=True))
        rows, waiting_s, awaited_s = self._pareto_front(waiting_s, awaited_s)
        return _Routes(waiting_s, awaited_s, ends[rows, self._states])

    def _pareto_front(self, waiting_s: Floats, awaited_s: Floats) -> tuple[Any, Floats, Floats]:
        """Returns, for each column, the rows that no other beats in both times, and their times.

        Where there are more than `max_routes`, some are dropped, but never the best in either time.
        """
        picks = []
        remaining_s = awaited_s
        while True:
            picks.append(remaining_s.argmin(0))
            unbeaten = waiting_s < waiting_s[picks[-1], self._states] * _FRONT_CLEARLY_LESS
            if not unbeaten.any():
                break
            if len(picks) == self._max_routes - 1:
                picks.append(waiting_s.argmin(0))
                break
            remaining_s = np.where(unbeaten, awaited_s, np.inf)
            # A column whose front is complete repeats its last pick.
            remaining_s[picks[-1], self._states] = np.where(unbeaten.any(0), np.inf, 0)
        rows = np.array(picks)
        return rows, waiting_s[rows, self._states], awaited_s[rows, self._states]

    def _finish(self, routes: _Routes, index: int) -> tuple[float, Candidate | None]:
        """Gives the remaining blocks to one node, and returns a lower bound on the time and the best placement."""
        costs = self._costs
        node = self._nodes[index]
        if costs.setup.output is None and not node.remote:  # an output layer on a local GPU has a setup of its own
            return np.inf, None
        if index not in self._last_stage_tables:
            self._last_stage_tables[index] = self._stage_s(node, self._states, self._block_count, last=True)
        reply_s, ubatch_s = self._last_stage_tables[index]
        prompt_output_s, token_output_s = costs.output_s(node)
        reply_s = reply_s + prompt_output_s + costs.workload.reply_tokens * token_output_s

        waiting_s = routes.if_waiting_s + reply_s + costs.ubatches * ubatch_s
        exposed_ubatches = np.where(costs.overlaps(node, self._states), 1, costs.ubatches)
        awaited_s = routes.if_awaited_s + reply_s + exposed_ubatches * ubatch_s
        total_s = np.maximum(waiting_s, awaited_s)
        route, start = np.unravel_index(total_s.argmin(), total_s.shape)
        if not np.isfinite(total_s[route, start]):
            return np.inf, None

        ends = routes.ends[route, start].copy()
        ends[index] = self._block_count
        lower_bound_s = np.maximum(waiting_s.min(0), awaited_s.min(0)).min()
        return float(lower_bound_s), Candidate(float(total_s[route, start]), self._placement(ends))

    def _placement(self, ends: Any) -> Placement:
        stages = []
        start = 0
        for end, name in sorted((int(end), node.name) for end, node in zip(ends, self._nodes, strict=True) if end):
            stages.append((name, end - start))
            start = end
        return Placement(tuple(stages), self._costs.setup)
