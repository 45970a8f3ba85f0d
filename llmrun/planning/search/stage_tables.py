"""Prices every run of blocks on one stage of the pipeline, which is a local device or a whole worker."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llmrun.planning.search.block_sums import Floats
from llmrun.planning.search.placement_cost import Costs, Schedule
from llmrun.planning.search.topology import Node


class StageTable(NamedTuple):
    """A stage's times, by the block at which it starts and then the one at which it ends.

    A last stage has one end, which is the model's.
    """

    path_s: Floats  # infinite where the blocks don't fit
    busy_s: Floats
    overlaps: Any  # by the start alone: if it is false, `busy_s` adds to that of the submitting thread
    ends: dict[str, Any]  # by device: where its blocks end, or 0 if it has none


def stage_table(costs: Costs, schedule: Schedule, nodes: Sequence[Node], last: bool) -> StageTable:
    """Returns the table for a device, or for a worker's devices in their own order or its reverse.

    A worker's blocks are divided so that its path and its busy time together are least.
    """
    if len(nodes) == 1:
        return _device_table(costs, schedule, nodes[0], last)
    inner = {node.name: _device_table(costs, schedule, node, last=False) for node in nodes}
    final = {node.name: _device_table(costs, schedule, node, last=True) for node in nodes} if last else inner
    best = final[nodes[0].name]
    for first, *rest in (list(inner), list(reversed(inner))):
        before = inner[first]
        for name in rest:
            best = _faster(best, _faster(final[name], _joined(before, final[name])))
            if name != rest[-1]:
                before = _faster(before, _faster(inner[name], _joined(before, inner[name])))
    return best


def _device_table(costs: Costs, schedule: Schedule, node: Node, last: bool) -> StageTable:
    states = np.arange(len(costs.sizes.blocks) + 1)
    start = states[:, None]
    end = states[-1:] if last else states
    allowed = (start < end) & costs.allows(node, start, end, last) & costs.fits(node, start, end, last)
    share = costs.share(schedule, node, start, end, last)
    overlaps = costs.overlaps(node, start, last)
    busy_s = np.where(allowed, np.where(overlaps, share.busy_s, share.waited_s), 0)
    ends = {node.name: np.broadcast_to(end, allowed.shape)}
    return StageTable(np.where(allowed, share.path_s, np.inf), busy_s, overlaps, ends)


def _joined(first: StageTable, second: StageTable) -> StageTable:
    """Returns the table of two that run one after the other, each with some blocks."""
    middle = ((first.path_s + first.busy_s)[:, :, None] + (second.path_s + second.busy_s)).argmin(1)
    start, end = np.indices(middle.shape)
    ends = {name: each[start, middle] for name, each in first.ends.items()}
    ends |= {name: each[middle, end] for name, each in second.ends.items()}
    path_s = first.path_s[start, middle] + second.path_s[middle, end]
    return StageTable(path_s, first.busy_s[start, middle] + second.busy_s[middle, end], first.overlaps, ends)


def _faster(one: StageTable, other: StageTable) -> StageTable:
    """Returns the faster of two tables' entries for each run of blocks."""
    keeps = one.path_s + one.busy_s <= other.path_s + other.busy_s
    ends = {name: np.where(keeps, one.ends.get(name, 0), other.ends.get(name, 0)) for name in one.ends | other.ends}
    path_s = np.where(keeps, one.path_s, other.path_s)
    return StageTable(path_s, np.where(keeps, one.busy_s, other.busy_s), one.overlaps, ends)
