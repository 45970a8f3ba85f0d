"""Chooses what the search takes as given: the context, the ubatch, the output layer's device and the experts in RAM."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llmrun.config.context_params import LONGEST_CHOSEN_CONTEXT
from llmrun.planning.search import shared_memory
from llmrun.planning.search.block_split import Found, fastest
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement_cost import Costs, Placement, Setup, Workload
from llmrun.planning.search.topology import Cluster
from llmrun.types.plans import DevicePlan

USEFUL_CONTEXT = 4096  # a shorter one is chosen only where nothing else fits
_CONTEXTS = (LONGEST_CHOSEN_CONTEXT, 24576, 16384, 12288, 8192, 6144, USEFUL_CONTEXT, 3072, 2048, 1024, 512)
_AFFORDABLE = 1.05  # how much longer a turn may take, for a context beyond the useful one
# The share of a turn that a worker must save. It makes loads longer and failures likelier, and timings are rough.
_WORKER_TOLL = 0.04
_UBATCHES = (512, 256, 128, 64)
# Larger ones make other streams wait, and pay only where each has the host's weights sent to a GPU.
_OFFLOAD_UBATCHES = (1024, 2048)
_EXPERT_STEPS = 6


@dataclass(frozen=True)
class PlacementConstraints:
    """What the user has set. None is for the planner to choose."""

    context: int | None = None
    ubatch_size: int | None = None
    batch_size: int | None = None
    cpu_experts: int | None = None
    stages: tuple[tuple[str, int], ...] = ()


def contexts(trained_context: int) -> list[int]:
    """Those to choose from, longest first."""
    return sorted({min(each, trained_context or each) for each in _CONTEXTS}, reverse=True)


def costs_of(sizes: Sizes, cluster: Cluster, setup: Setup) -> Costs:
    return Costs(sizes, cluster, setup, Workload.typical(setup.context))


def choose(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints) -> Placement | None:
    """None if nothing fits."""
    ladder = [constraints.context] if constraints.context else contexts(sizes.trained_context)
    longer = [each for each in ladder if each > USEFUL_CONTEXT]
    shorter = ladder[len(longer) :] or [longer.pop()]
    if not (base := fastest_at(sizes, cluster, constraints, shorter[0])):
        fitting = next((each for each in shorter[1:] if fits(sizes, cluster, constraints, each)), None)
        base, longer = fastest_at(sizes, cluster, constraints, fitting) if fitting else None, []
    if not base:
        return None
    toll_s = _WORKER_TOLL * base.total_s
    tolled = cluster.with_nodes(*(replace(node, toll_s=toll_s) for node in cluster.others if node.remote))

    def worthwhile_at(context: int) -> Found | None:
        if not (found := fastest_at(sizes, tolled, constraints, context)):
            return None
        return Found(costs_of(sizes, cluster, found.placement.setup).times(found.placement).total_s, found.placement)

    if any(cluster.node(name).remote for name, _ in base.placement.stages):
        base = worthwhile_at(base.placement.setup.context) or base
    best, at = base, 0  # the longest is tried first, as it usually passes; after that it is a bisection
    while longer:
        found = worthwhile_at(longer[at])
        if found and found.total_s <= base.total_s * _AFFORDABLE:
            best, longer = found, longer[:at]
        else:
            longer = longer[at + 1 :]
        at = len(longer) // 2
    return best.placement


def fastest_at(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> Found | None:
    counts = _expert_counts(sizes, cluster, constraints, context)
    stride = -(-len(counts) // _EXPERT_STEPS) if len(counts) > 2 * _EXPERT_STEPS else 1
    setups = _setups(cluster, constraints, context, {*counts[::stride], counts[-1]})
    best = _fastest_of(sizes, cluster, constraints, setups)
    if best and stride > 1:
        setup = best.placement.setup
        nearby = [replace(setup, cpu_experts=each) for each in counts if abs(each - setup.cpu_experts) < stride]
        best = _fastest_of(sizes, cluster, replace(constraints, ubatch_size=setup.ubatch_size), nearby) or best
    return best


def fits(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> bool:
    """Quicker than finding the fastest."""
    counts = _expert_counts(sizes, cluster, constraints, context)
    setups = _setups(cluster, constraints, context, {counts[0], counts[-1]})
    smallest = min(setup.ubatch_size for setup in setups)
    return any(_fastest_of(sizes, cluster, constraints, [setup]) for setup in setups if setup.ubatch_size == smallest)


def corrected(sizes: Sizes, cluster: Cluster, placement: Placement, exact: Sequence[DevicePlan]) -> Cluster:
    """After a dry load of the placement has shown it to be over a budget."""
    costs, nodes = costs_of(sizes, cluster, placement.setup), []
    estimates = {each[0].name: float(costs.bytes_on(*each)) for each in costs.holdings(placement)}
    for device in exact:
        if device.used_bytes > device.budget_bytes:
            more = device.used_bytes - estimates[device.name]
            more = more if more > 0 else device.used_bytes - device.budget_bytes
            node = cluster.node(device.name)
            nodes.append(replace(node, extra_bytes=node.extra_bytes + more + 1))
    return cluster.with_nodes(*nodes)


def _setups(
    cluster: Cluster, constraints: PlacementConstraints, context: int, expert_counts: Iterable[int]
) -> list[Setup]:
    """Of equally fast ones, the first wins."""
    gpus = [node.name for node in cluster.others if not node.remote]
    outputs = [*gpus, cluster.host.name, *[None] * any(node.remote for node in cluster.others)]
    setups = []
    for output, cpu_experts in itertools.product(outputs, sorted(expert_counts)):
        offloads = output is not None and cluster.node(output).helps_host and cluster.host_takes_blocks
        sizes = [constraints.ubatch_size] if constraints.ubatch_size else [*_UBATCHES, *_OFFLOAD_UBATCHES * offloads]
        allowed = dict.fromkeys(min(size, constraints.batch_size or size) for size in sizes)
        setups += [Setup(context, size, output, cpu_experts) for size in allowed]
    return setups


def _expert_counts(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> Sequence[int]:
    """From none to as many as the host has room for."""
    if constraints.cpu_experts is not None:
        return [constraints.cpu_experts]
    if constraints.stages or not (cluster.host_takes_blocks and cluster.others and sizes.experts_used):
        return [0]
    ubatch_size = constraints.ubatch_size or _UBATCHES[-1]
    counts = range(1, len(sizes.blocks) + 1)
    costs = (costs_of(sizes, cluster, Setup(context, ubatch_size, None, count)) for count in counts)
    return range(1 + sum(bool(each.fits(cluster.host, 0, 0)) for each in costs))


def _fastest_of(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, setups: Sequence[Setup]
) -> Found | None:
    if constraints.stages:
        return _fastest_as_wished(sizes, cluster, constraints, setups)

    larger = [setup for setup in setups if setup.ubatch_size > (constraints.ubatch_size or _UBATCHES[0])]

    def search(cluster: Cluster) -> Found | None:
        found = fastest(costs_of(sizes, cluster, setup) for setup in setups if setup not in larger)
        if found and (found.placement.setup.cpu_experts or cluster.host.name in dict(found.placement.stages)):
            return _best([found, fastest(costs_of(sizes, cluster, setup) for setup in larger)])
        return found

    def within_pools(cluster: Cluster) -> Found | None:
        if not (found := search(cluster)):
            return None
        divisions = shared_memory.divisions(costs_of(sizes, cluster, found.placement.setup), found.placement)
        return _best(map(within_pools, divisions)) if divisions else found

    return within_pools(cluster)


def _best(found: Iterable[Found | None]) -> Found | None:
    return min(filter(None, found), key=lambda each: each.total_s, default=None)


def _fastest_as_wished(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, setups: Sequence[Setup]
) -> Found | None:
    found = []
    for setup in setups:
        costs, placement = costs_of(sizes, cluster, setup), Placement(constraints.stages, setup)
        usable = setup.output or cluster.node(constraints.stages[-1][0]).remote
        if usable and all(costs.fits(*each) for each in costs.holdings(placement)):
            found += (
                [] if shared_memory.divisions(costs, placement) else [Found(costs.times(placement).total_s, placement)]
            )
    return _best(found)
