"""Chooses a placement whose exact sizes, and not only the cost model's estimates, are within the budgets.

The context and the sequences are chosen and checked before anything is timed. Otherwise timings would decide which
placements are checked, so which estimates are corrected, and in the end what fits.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from llmrun.planning.search import choice
from llmrun.planning.search.budgets import over_budget
from llmrun.planning.search.context_length import choose_context
from llmrun.planning.search.leftover_memory import with_more_sequences
from llmrun.planning.search.memory_cost import MemoryCosts
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Placement, PlacementConstraints
from llmrun.planning.search.topology import Cluster
from llmrun.types.plans import DevicePlan

_MAX_CORRECTIONS = 8

DryLoad = Callable[[Placement], Sequence[DevicePlan]]
"""Returns the exact bytes that a placement puts on each device, and their budgets."""

_Chooser = Callable[[Sizes, Cluster, PlacementConstraints], Placement | None]


class Checked(NamedTuple):
    """A placement that passed its dry load, or None if nothing fits, and the cluster with all that was learned."""

    placement: Placement | None
    cluster: Cluster


def choose_checked(
    sizes: Sizes,
    cluster: Cluster,
    constraints: PlacementConstraints,
    dry_load: DryLoad,
    timed: Callable[[Cluster], Cluster],
) -> Checked:
    """Returns the placement to use. `timed` gives a cluster its speeds, and is called only if the model fits."""
    fitting, cluster = _until_within_budgets(choose_context, sizes, cluster, constraints, dry_load)
    if not fitting:
        return Checked(None, cluster)
    add_sequences = functools.partial(with_more_sequences, fitting)
    fuller, corrected = _until_within_budgets(add_sequences, sizes, cluster, constraints, dry_load)
    if fuller:
        fitting = fuller
        cluster = corrected
    constraints = replace(constraints, context=fitting.setup.context, sequences=fitting.setup.sequences)
    fastest, cluster = _until_within_budgets(choice.choose, sizes, timed(cluster), constraints, dry_load)
    return Checked(fastest or fitting, cluster)


def _until_within_budgets(
    choose: _Chooser, sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, dry_load: DryLoad
) -> Checked:
    for _ in range(_MAX_CORRECTIONS):
        placement = choose(sizes, cluster, constraints)
        if not placement:
            break
        over = over_budget(dry_load(placement))
        if not over:
            return Checked(placement, cluster)
        cluster = _corrected(sizes, cluster, placement, over)
    return Checked(None, cluster)


def _corrected(sizes: Sizes, cluster: Cluster, placement: Placement, over: Sequence[DevicePlan]) -> Cluster:
    """Returns the cluster with higher estimates for the devices that the placement's dry load found over budget."""
    costs = MemoryCosts(sizes, cluster, placement.setup)
    estimated_bytes = {holding.node.name: float(costs.bytes_on(*holding)) for holding in costs.holdings(placement)}
    nodes = []
    for device in over:
        error_bytes = device.used_bytes - estimated_bytes[device.name]
        if error_bytes <= 0:  # the estimate held, but the budget is smaller than the search took it to be
            error_bytes = device.used_bytes - device.budget_bytes
        node = cluster.node(device.name)
        nodes.append(replace(node, extra_bytes=node.extra_bytes + error_bytes + 1))
    return cluster.with_nodes(*nodes)
