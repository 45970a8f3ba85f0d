"""Finds the fastest way to split the blocks among devices, by dynamic programming over how many are placed.

A schedule takes the sum of its stages' paths, plus the time for which the slowest is busy. A route is a way to place
some leading blocks. Its sum alone counts if a later stage turns out slower, and otherwise its slowest stage counts too.
So each state keeps a Pareto front: the routes that no other beats in both. Local devices come before all workers.
"""

import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from llmrun.planning.search.block_sums import Floats
from llmrun.planning.search.placement import Candidate, Placement
from llmrun.planning.search.placement_cost import Costs, Schedule
from llmrun.planning.search.stage_tables import StageTable, stage_table
from llmrun.planning.search.topology import Node

_EVERY_ORDER_UP_TO = 4  # stages besides the host; more are tried in two likely orders, with any of them left out
_MOST_ROUTES = 24  # per state
_CLEARLY_LESS = 1 - 1e-9  # so that rounding doesn't break a tie
_FRONT_CLEARLY_LESS = 1 - 1e-12


class Options(NamedTuple):
    """A setup's costs, with schedules that differ only in their sizes of piece, largest first."""

    costs: Costs
    schedules: list[Schedule]


class _Routes(NamedTuple):
    """Arrays that are indexed by route, then by the number of blocks placed. An infinite time marks no route."""

    if_waiting_s: Floats  # their part of the time if a later stage is the slowest
    if_awaited_s: Floats  # their part if one of their own is
    ends: Any  # with a third index, the node: where its blocks end, or 0 if it has none. A bound's are None.


def fastest(options: Iterable[Options]) -> Candidate | None:
    """Returns the fastest placement by any of these options, or None if nothing fits. Of equals, the first wins.

    A quick pass bounds each schedule's time, and only those that could still win get the full one.
    """
    # An entry has a lower bound, the option's rank, its remaining schedules, and the first one's search once bounded.
    queue: list[tuple[float, tuple[int, int], Options, _Search | None]]
    queue = [(0, (index, 0), each, None) for index, each in enumerate(options)]
    best: Candidate | None = None
    best_rank = (0, 0)
    while queue:
        bound_s, rank, (costs, schedules), search = heapq.heappop(queue)
        limit_s = np.inf
        if best:
            limit_s = best.total_s / _CLEARLY_LESS if rank < best_rank else best.total_s * _CLEARLY_LESS
        if bound_s >= limit_s:
            continue
        if search:
            if candidate := search.best_below(limit_s):
                best = candidate
                best_rank = rank
            continue
        search = _Search(costs, schedules[0])
        bound_s = search.lower_bound_s()
        heapq.heappush(queue, (bound_s, rank, Options(costs, schedules), search))
        if len(schedules) > 1:
            finer_s = bound_s * _least_share_with_smaller_pieces(costs, schedules[0])
            heapq.heappush(queue, (finer_s, (rank[0], rank[1] + 1), Options(costs, schedules[1:]), None))
    return best


def _least_share_with_smaller_pieces(costs: Costs, schedule: Schedule) -> float:
    """Returns the share of a schedule's time that is left if filling and draining the pipeline take no time."""
    pieces = costs.workload.prompt_tokens / schedule.piece_tokens
    return pieces / (pieces + len(costs.cluster.others))


class _Search:
    """The search in one setup and one schedule. The stages besides the host go by their index."""

    def __init__(self, costs: Costs, schedule: Schedule) -> None:
        self._costs = costs
        self._schedule = schedule
        self._names = [node.name for node in costs.cluster.nodes]
        by_runner: dict[str, list[Node]] = {}
        for node in costs.cluster.others:
            by_runner.setdefault(node.runner, []).append(node)
        self._stages = list(by_runner.values())
        self._workers = frozenset(index for index, nodes in enumerate(self._stages) if nodes[0].remote)
        self._block_count = len(costs.sizes.blocks)
        self._states = np.arange(self._block_count + 1)  # every number of blocks that may have been placed
        self._tables: dict[tuple[int, bool], StageTable] = {}
        # An output layer on a worker needs one, and so do pieces that are smaller than a ubatch.
        self._needs_worker = costs.setup.output is None or schedule.piece_tokens < costs.piece_sizes()[0]

    def lower_bound_s(self) -> float:
        """Returns a time that no placement beats, which is infinite if none fits.

        Each state keeps a single route, which may not exist: it has the least of each of the two times.
        """
        on_host = self._on_host()._replace(ends=None)
        alone = self._host_alone()
        bounds_s = [alone.total_s if alone else np.inf]
        bounds_s += [self._totals_s(routes, index).min() for routes, index in self._routes_before_last(on_host)]
        self._tables.clear()  # most searches end here, and hundreds may be waiting
        return float(min(bounds_s))

    def best_below(self, limit_s: float) -> Candidate | None:
        """Returns the fastest placement, or None if it takes this long or longer."""
        best = self._host_alone()
        for routes, index in self._routes_before_last(self._on_host()):
            totals_s = self._totals_s(routes, index)
            route, start = np.unravel_index(totals_s.argmin(), totals_s.shape)
            if totals_s[route, start] < (best.total_s * _CLEARLY_LESS if best else np.inf):
                ends = dict(zip(self._names, routes.ends[route, start], strict=True))
                ends |= {name: each[start, 0] for name, each in self._table(index, last=True).ends.items()}
                best = Candidate(float(totals_s[route, start]), self._placement(ends))
        return best if best and best.total_s < limit_s else None

    @functools.cached_property
    def _host_may_hold(self) -> Any:
        """Whether the host may hold each number of blocks. They are leading ones, which get its fastest kernels."""
        costs = self._costs
        host = costs.cluster.host
        ends = self._states
        # An MoE cache serves only blocks on a GPU. The cost model sees no gain in it, and would avoid it.
        takes_blocks = costs.cluster.host_takes_blocks and not costs.sizes.moe_cache_bytes
        allowed = costs.allows(host, 0, ends) & costs.fits(host, 0, ends) & ((ends == 0) | takes_blocks)
        if costs.setup.output not in (None, host.name):
            return allowed & costs.fits(costs.cluster.node(costs.setup.output), 0, 0)
        return allowed

    def _host_alone(self) -> Candidate | None:
        if self._needs_worker or not self._host_may_hold[-1]:
            return None
        placement = self._placement({self._costs.cluster.host.name: self._block_count})
        return Candidate(self._costs.schedule_s(placement, self._schedule), placement)

    def _on_host(self) -> _Routes:
        """Returns the routes over the host alone."""
        cluster = self._costs.cluster
        share = self._costs.share(self._schedule, cluster.host, 0, self._states)
        path_s = np.where(self._host_may_hold, share.path_s, np.inf)
        awaited_s = path_s + share.waited_s
        waiting_s = path_s if cluster.host_overlaps else awaited_s
        ends = np.zeros((1, len(self._states), len(self._names)), np.int16)
        ends[0, :, 0] = self._states
        return _Routes(waiting_s[None], awaited_s[None], ends)

    def _routes_before_last(self, on_host: _Routes) -> Iterator[tuple[_Routes, int]]:
        """Yields sets of routes, each with a stage that they don't use and that may come last."""
        if not self._host_may_hold.any():
            return
        everything = frozenset(range(len(self._stages)))
        may_be_last = self._workers if self._needs_worker else everything
        if len(everything) > _EVERY_ORDER_UP_TO:
            for order in self._likely_orders():
                routes = on_host
                for index in order:
                    if index in may_be_last:
                        yield routes, index
                    if index != order[-1]:
                        routes = self._merge(routes, self._extend(routes, index))
            return
        known = {frozenset[int](): on_host}
        for index in sorted(may_be_last):
            earlier = everything if index in self._workers else everything - self._workers
            yield self._within(earlier - {index}, known), index

    def _within(self, indexes: frozenset[int], known: dict[frozenset[int], _Routes]) -> _Routes:
        """Returns the best routes over any of these stages, and adds them to those known."""
        if indexes not in known:
            without = {
                index: self._within(indexes - {index}, known) for index in sorted(indexes & self._workers or indexes)
            }
            extended = [self._extend(routes, index) for index, routes in without.items()]
            known[indexes] = self._merge(*without.values(), *extended)
        return known[indexes]

    def _likely_orders(self) -> list[tuple[int, ...]]:
        """Returns one order that ends with the fastest worker, and one that ends with the one with most to do."""
        costs = self._costs
        busy_s = []
        most_busy_s = []
        for nodes in self._stages:
            busy_s.append(min(costs.share(self._schedule, node, 0, self._block_count).busy_s for node in nodes))
            most_busy_s.append(busy_s[-1] * sum(costs.fits(node, 0, self._states).sum() for node in nodes))
        indexes = range(len(self._stages))
        by_speed = sorted(indexes, key=lambda index: (index in self._workers, -busy_s[index]))
        by_work = sorted(indexes, key=lambda index: (index in self._workers, most_busy_s[index]))
        return list(dict.fromkeys([tuple(by_speed), tuple(by_work)]))

    def _table(self, index: int, last: bool) -> StageTable:
        if (index, last) not in self._tables:
            self._tables[index, last] = stage_table(self._costs, self._schedule, self._stages[index], last)
        return self._tables[index, last]

    def _extend(self, routes: _Routes, index: int) -> _Routes:
        """Returns the best routes that go on from these with one more stage."""
        table = self._table(index, last=False)
        reached = _distinct(routes)
        _, starts = reached.nonzero()
        waiting_s, awaited_s = _followed(
            routes.if_waiting_s[reached][:, None], routes.if_awaited_s[reached][:, None], table, starts
        )
        if routes.ends is None:
            return _least(waiting_s, awaited_s)
        rows, waiting_s, awaited_s = self._pareto_front(waiting_s, awaited_s)
        ends = routes.ends[reached][rows]
        for name, stage_ends in table.ends.items():
            ends[:, :, self._names.index(name)] = stage_ends[starts[rows], self._states]
        return _Routes(waiting_s, awaited_s, ends)

    def _merge(self, *sets: _Routes) -> _Routes:
        """Returns the best routes of several sets."""
        waiting_s = np.concatenate([each.if_waiting_s for each in sets])
        awaited_s = np.concatenate([each.if_awaited_s for each in sets])
        if sets[0].ends is None:
            return _least(waiting_s, awaited_s)
        rows, waiting_s, awaited_s = self._pareto_front(waiting_s, awaited_s)
        return _Routes(waiting_s, awaited_s, np.concatenate([each.ends for each in sets])[rows, self._states])

    def _pareto_front(self, waiting_s: Floats, awaited_s: Floats) -> tuple[Any, Floats, Floats]:
        """Returns, for each column, the rows that no other beats in both times, and their times.

        Where there are more than `_MOST_ROUTES`, some are dropped, but never the best in either time.
        """
        picks = []
        remaining_s = awaited_s
        while True:
            picks.append(remaining_s.argmin(0))
            unbeaten = waiting_s < waiting_s[picks[-1], self._states] * _FRONT_CLEARLY_LESS
            if not unbeaten.any():
                break
            if len(picks) == _MOST_ROUTES - 1:
                picks.append(waiting_s.argmin(0))
                break
            remaining_s = np.where(unbeaten, awaited_s, np.inf)
            # A column whose front is complete repeats its last pick.
            remaining_s[picks[-1], self._states] = np.where(unbeaten.any(0), np.inf, 0)
        rows = np.array(picks)
        return rows, waiting_s[rows, self._states], awaited_s[rows, self._states]

    def _totals_s(self, routes: _Routes, index: int) -> Floats:
        """Returns the whole time of each route, if this stage takes the remaining blocks."""
        table = self._table(index, last=True)
        _, totals_s = _followed(routes.if_waiting_s[..., None], routes.if_awaited_s[..., None], table, self._states)
        return totals_s[..., 0]

    def _placement(self, ends: dict[str, Any]) -> Placement:
        used = sorted((int(end), name) for name, end in ends.items() if end)
        pairs = itertools.pairwise([(0, ""), *used])
        return Placement(tuple((name, end - start) for (start, _), (end, name) in pairs), self._costs.setup)


def _followed(waiting_s: Floats, awaited_s: Floats, table: StageTable, starts: Any) -> tuple[Floats, Floats]:
    """Returns the two times of routes that go on with a stage from these starts, for each of its ends."""
    path_s = table.path_s[starts]
    # A stage that the submitting thread waits for follows only others of its kind, and so adds to their busy time.
    slowest_s = np.where(table.overlaps[starts], waiting_s, awaited_s) + table.busy_s[starts]
    return waiting_s + path_s, np.maximum(awaited_s, slowest_s) + path_s


def _distinct(routes: _Routes) -> Any:
    """Returns a mask of the routes that exist and don't repeat the one before them."""
    mask = np.isfinite(routes.if_waiting_s)
    mask[1:] &= routes.if_waiting_s[1:] != routes.if_waiting_s[:-1]
    return mask


def _least(waiting_s: Floats, awaited_s: Floats) -> _Routes:
    return _Routes(waiting_s.min(0, keepdims=True), awaited_s.min(0, keepdims=True), None)
