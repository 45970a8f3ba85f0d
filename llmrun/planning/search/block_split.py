"""Finds the fastest way to deal the blocks out, by dynamic programming over how many are placed.

The last device overlaps with those before it, so a turn takes the greater of two sums: one where it is the
bottleneck, and one where they are. Neither decides alone, so each state keeps the routes that no other beats in both.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from llmrun.planning.search.placement_cost import Costs, Floats, Placement
from llmrun.planning.search.topology import Node

EVERY_ORDER_UP_TO = 4  # devices besides the host; more are tried in two likely orders, with any left out
_ROUTES = 24  # per state


class Found(NamedTuple):
    total_s: float
    placement: Placement


class _Routes(NamedTuple):
    """Indexed by route, then by the number of blocks placed."""

    if_waiting_s: Floats  # their part of a turn if they wait for the last device
    if_awaited_s: Floats  # and if it waits for them
    ends: Any  # then by node: where its blocks end, or 0


def fastest(options: Iterable[Costs]) -> Found | None:
    """Over several setups. A quick pass bounds each one's time, and only those that could win get the full one."""
    best: Found | None = None
    bounded = []
    for costs in options:
        lower_s, found = _Search(costs, 2).run()
        bounded.append((lower_s, costs))
        best = _better(best, found)
    for lower_s, costs in sorted(bounded, key=lambda each: each[0]):
        if best and lower_s < best.total_s * (1 - 1e-9):
            best = _better(best, _Search(costs, _ROUTES).run()[1])
    return best


def _better(best: Found | None, found: Found | None) -> Found | None:
    return found if found and (not best or found.total_s < best.total_s * (1 - 1e-9)) else best


class _Search:
    def __init__(self, costs: Costs, width: int) -> None:
        self._costs, self._width = costs, width
        self._nodes = costs.cluster.nodes
        self._blocks = len(costs.sizes.blocks)
        self._all = np.arange(self._blocks + 1)
        self._tables: dict[int, tuple[Floats, Floats]] = {}
        self._last_tables: dict[int, tuple[Floats, Floats]] = {}

    def run(self) -> tuple[float, Found | None]:
        """A time that no placement beats, and the best one found."""
        costs, first = self._costs, self._on_host()
        if not np.isfinite(first.if_waiting_s).any():
            return np.inf, None
        lower_s, best = np.inf, None
        if costs.setup.output and np.isfinite(first.if_waiting_s[0, -1]):
            placement = self._placement(first.ends[0, -1])
            best = Found(costs.times(placement).total_s, placement)
            lower_s = best.total_s
        for routes, index in self._beginnings(first):
            bound_s, found = self._finish(routes, index)
            lower_s, best = min(lower_s, bound_s), _better(best, found)
        return lower_s, best

    def _on_host(self) -> _Routes:
        """Leading blocks, as only those get the CPU's fastest kernels."""
        costs, host, ends = self._costs, self._nodes[0], self._all
        allowed = costs.fits(host, 0, ends) & ((ends == 0) | costs.cluster.host_takes_blocks)
        if costs.setup.output not in (None, host.name):
            allowed &= costs.fits(costs.cluster.node(costs.setup.output), 0, 0)
        decode_s = np.where(allowed, costs.workload.reply_tokens * costs.decode_s(host, 0, ends), np.inf)
        ubatch_s = costs.ubatch_s(host, 0, ends)
        awaited_s = decode_s + costs.ubatches * ubatch_s
        waiting_s = decode_s + ubatch_s if costs.cluster.host_overlaps else awaited_s
        route = np.zeros((1, len(ends), len(self._nodes)), np.int16)
        route[0, :, 0] = ends
        return _Routes(waiting_s[None], awaited_s[None], route)

    def _beginnings(self, first: _Routes) -> Iterator[tuple[_Routes, int]]:
        """Routes, each with a node that isn't in them."""
        others = range(1, len(self._nodes))
        if len(others) > EVERY_ORDER_UP_TO:
            for order in self._likely_orders(others):
                routes = first
                for index in order:
                    yield routes, index
                    routes = self._prune(routes, self._extend(routes, index))
            return
        within: dict[frozenset[int], _Routes] = {frozenset(): first}  # the routes over any of these nodes
        for count in range(1, len(others)):
            for chosen in map(frozenset, itertools.combinations(others, count)):
                fewer = [(within[chosen - {index}], index) for index in sorted(chosen)]
                within[chosen] = self._prune(*(routes for routes, _ in fewer), *itertools.starmap(self._extend, fewer))
        for index in others:
            yield within[frozenset(others) - {index}], index

    def _likely_orders(self, indexes: Sequence[int]) -> set[tuple[int, ...]]:
        """Local GPUs first, beside any experts in RAM; last, the fastest worker, or the one with most to overlap."""
        ubatch_s = {index: float(self._costs.ubatch_s(self._nodes[index], 0, self._blocks)) for index in indexes}
        held = {index: int(self._costs.fits(self._nodes[index], 0, self._all).sum()) for index in indexes}
        return {
            tuple(sorted(indexes, key=lambda index: (self._nodes[index].remote, -ubatch_s[index]))),
            tuple(sorted(indexes, key=lambda index: (self._nodes[index].remote, ubatch_s[index] * held[index]))),
        }

    def _stage_s(self, node: Node, start: Any, end: Any, last: bool) -> tuple[Floats, Floats]:
        """For all but the ubatches, and for one of those."""
        costs = self._costs
        allowed = (start < end) & costs.fits(node, start, end, last)
        reply_s = costs.workload.reply_tokens * costs.decode_s(node, start, end) + costs.once_s(node)
        return np.where(allowed, reply_s, np.inf), costs.ubatch_s(node, start, end, last)

    def _extend(self, routes: _Routes, index: int) -> _Routes:
        if index not in self._tables:
            reply_s, ubatch_s = self._stage_s(self._nodes[index], self._all[:, None], self._all, last=False)
            self._tables[index] = (reply_s + ubatch_s, reply_s + self._costs.ubatches * ubatch_s)
        reached = np.isfinite(routes.if_waiting_s)
        waiting_s, awaited_s = (
            so_far[reached][:, None] + table[reached.nonzero()[1]]
            for so_far, table in zip(routes[:2], self._tables[index], strict=True)
        )
        picks, waiting_s, awaited_s = self._front(waiting_s, awaited_s)
        ends = routes.ends[reached][picks]
        ends[:, :, index] = self._all
        return _Routes(waiting_s, awaited_s, ends)

    def _prune(self, *candidates: _Routes) -> _Routes:
        waiting_s, awaited_s, ends = map(np.concatenate, zip(*candidates, strict=True))
        picks, waiting_s, awaited_s = self._front(waiting_s, awaited_s)
        return _Routes(waiting_s, awaited_s, ends[picks, self._all])

    def _front(self, waiting_s: Floats, awaited_s: Floats) -> tuple[Any, Floats, Floats]:
        """In each column, the rows that no other beats in both. The best in either is always among them."""
        picks, left_s = [], awaited_s
        while True:
            picks.append(left_s.argmin(0))
            better = waiting_s < waiting_s[picks[-1], self._all] * (1 - 1e-12)
            if not better.any():
                break
            if len(picks) == self._width - 1:
                picks.append(waiting_s.argmin(0))
                break
            left_s = np.where(better, awaited_s, np.inf)
            left_s[picks[-1], self._all] = np.where(better.any(0), np.inf, 0)  # a finished column repeats itself
        rows = np.array(picks)
        return rows, waiting_s[rows, self._all], awaited_s[rows, self._all]

    def _finish(self, routes: _Routes, index: int) -> tuple[float, Found | None]:
        costs, node = self._costs, self._nodes[index]
        if not (costs.setup.output or node.remote):
            return np.inf, None
        if index not in self._last_tables:
            self._last_tables[index] = self._stage_s(node, self._all, self._blocks, last=True)
        reply_s, ubatch_s = self._last_tables[index]
        prompt_ending_s, token_ending_s = costs.ending_s(node)
        reply_s = reply_s + prompt_ending_s + costs.workload.reply_tokens * token_ending_s
        waiting_s = routes.if_waiting_s + reply_s + costs.ubatches * ubatch_s
        awaited_s = (
            routes.if_awaited_s + reply_s + np.where(costs.overlaps(node, self._all), 1, costs.ubatches) * ubatch_s
        )
        total_s = np.maximum(waiting_s, awaited_s)
        route, start = np.unravel_index(total_s.argmin(), total_s.shape)
        if not np.isfinite(total_s[route, start]):
            return np.inf, None
        ends = routes.ends[route, start].copy()
        ends[index] = self._blocks
        lower_s = np.maximum(waiting_s.min(0), awaited_s.min(0)).min()
        return float(lower_s), Found(float(total_s[route, start]), self._placement(ends))

    def _placement(self, ends: Any) -> Placement:
        used = sorted((int(end), node.name) for end, node in zip(ends, self._nodes, strict=True) if end)
        starts = [0, *(end for end, _ in used)]
        stages = tuple((name, end - start) for (end, name), start in zip(used, starts, strict=False))
        return Placement(stages, self._costs.setup)
