"""Finds the fastest placement at a given context, by trying each setup: ubatch size, output device and so on."""

import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from llmrun.config.context_params import DEFAULT_UBATCH
from llmrun.planning.search import block_split, shared_memory
from llmrun.planning.search.memory_cost import MemoryCosts
from llmrun.planning.search.model_sizes import CELL_PADDING, Sizes
from llmrun.planning.search.placement import Candidate, Placement, PlacementConstraints, Setup
from llmrun.planning.search.placement_cost import Company, Costs, Schedule, Workload
from llmrun.planning.search.topology import Cluster

SMALLEST_UBATCH = 64
# Small ones take less memory, and let a local GPU start on a prompt while the devices before it go on.
_UBATCHES = (DEFAULT_UBATCH, 256, 128, SMALLEST_UBATCH)
# Larger ones make other streams wait, and pay only where each ubatch has the host's weights sent to a GPU.
_OFFLOAD_UBATCHES = (1024, 2048)
_COARSE_EXPERT_COUNTS = 6


class Aim(enum.Enum):
    """The time that a search minimises."""

    ROUGH_TURN = enum.auto()  # the typical turn with its prompt in whole ubatches, which is the quickest to search
    TURN = enum.auto()  # `Costs.times`
    COMPANY = enum.auto()  # `Costs.in_company_s`
    SHORT_REPLY = enum.auto()  # `Costs.times` for a turn in which the wait for the first token weighs more


def fastest_at(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int, aim: Aim = Aim.ROUGH_TURN
) -> Candidate | None:
    """Returns the fastest placement, or None if none fits.

    Where many numbers of blocks could have their experts in RAM, it tries a few, and then those around the best.
    """
    counts = _expert_counts(sizes, cluster, constraints, context)
    stride = math.ceil(len(counts) / _COARSE_EXPERT_COUNTS) if len(counts) > 2 * _COARSE_EXPERT_COUNTS else 1
    setups = _setups(sizes, cluster, constraints, context, {*counts[::stride], counts[-1]})
    best = _fastest_of(sizes, cluster, constraints, setups, aim)
    if not best or stride == 1:
        return best
    setup = best.placement.setup
    nearby = [
        replace(setup, cpu_experts=count, pipelined=setup.pipelined and not count)
        for count in counts
        if abs(count - setup.cpu_experts) < stride
    ]
    return _fastest_of(sizes, cluster, replace(constraints, ubatch_size=setup.ubatch_size), nearby, aim) or best


def any_fitting(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> Placement | None:
    """Returns some placement that fits, or None. It is quicker than `fastest_at`, and no timing changes its answer."""
    cluster = cluster.with_nominal_speeds()
    counts = _expert_counts(sizes, cluster, constraints, context)
    setups = _setups(sizes, cluster, constraints, context, {counts[0], counts[-1]})
    smallest_ubatch = min(setup.ubatch_size for setup in setups)
    for setup in setups:
        if setup.ubatch_size == smallest_ubatch and (
            candidate := _fastest_of(sizes, cluster, constraints, [setup], Aim.ROUGH_TURN)
        ):
            return candidate.placement
    return None


def fits(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> bool:
    """Returns whether any placement fits."""
    return any_fitting(sizes, cluster, constraints, context) is not None


def holds(costs: Costs, placement: Placement) -> bool:
    """Returns whether the setup allows the placement, and it fits each node and each shared memory."""
    each_fits = all(costs.allows(*holding) and costs.fits(*holding) for holding in costs.holdings(placement))
    return each_fits and not shared_memory.divisions(costs, placement)


def with_largest_ubatch(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, placement: Placement
) -> Placement:
    """Returns the placement with the largest usual ubatch that fits, or as it is if its own is no smaller."""
    for ubatch_size in _ubatch_sizes(cluster, constraints, output=None):
        larger = replace(placement, setup=replace(placement.setup, ubatch_size=ubatch_size))
        if ubatch_size > placement.setup.ubatch_size and holds(Costs(sizes, cluster, larger.setup), larger):
            return larger
    return placement


def _setups(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int, expert_counts: Iterable[int]
) -> list[Setup]:
    """Returns the setups to try, in order of preference, since the first of equally fast ones wins."""
    outputs: list[str | None] = [node.name for node in cluster.local_gpus]
    outputs.append(cluster.host.name)
    if any(node.remote for node in cluster.others):
        outputs.append(None)
    sequences = constraints.sequences_for(sizes)
    setups = [
        Setup(context, ubatch_size, output, cpu_experts, sequences)
        for output, cpu_experts in itertools.product(outputs, sorted(expert_counts))
        for ubatch_size in _ubatch_sizes(cluster, constraints, output)
    ]
    return setups + _pipelined(cluster, setups)


def _pipelined(cluster: Cluster, setups: Sequence[Setup]) -> list[Setup]:
    """Returns those of the setups that llama.cpp could pipeline between this machine's GPUs, with that turned on."""
    gpus = [node.name for node in cluster.local_gpus]
    if len(gpus) < 2:
        return []
    # llama.cpp drains the pipeline before it reuses a graph, which it does until the KV cache has grown by a step.
    least_ubatch = min(CELL_PADDING, max(setup.ubatch_size for setup in setups))
    return [
        replace(setup, pipelined=True)
        for setup in setups
        if setup.output in gpus and not setup.cpu_experts and setup.ubatch_size >= least_ubatch
    ]


def _ubatch_sizes(cluster: Cluster, constraints: PlacementConstraints, output: str | None) -> list[int]:
    if constraints.ubatch_size:
        wanted = [constraints.ubatch_size]
    elif output is not None and cluster.node(output).takes_op_offload and cluster.host_takes_blocks:
        wanted = [*_UBATCHES, *_OFFLOAD_UBATCHES]
    else:
        wanted = list(_UBATCHES)
    return list(dict.fromkeys(min(size, constraints.batch_size or size) for size in wanted))


def _expert_counts(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> Sequence[int]:
    """Returns the numbers of blocks whose experts may be in RAM, from none to as many as the host has room for."""
    if constraints.cpu_experts is not None:
        return [constraints.cpu_experts]
    if constraints.stages or not (cluster.host_takes_blocks and cluster.others and sizes.experts_used):
        return [0]
    ubatch_size = constraints.ubatch_size or SMALLEST_UBATCH
    sequences = constraints.sequences_for(sizes)
    most = 0
    for count in range(1, len(sizes.blocks) + 1):
        if MemoryCosts(sizes, cluster, Setup(context, ubatch_size, None, count, sequences)).fits(cluster.host, 0, 0):
            most = count
    return range(most + 1)


def _fastest_of(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, setups: Sequence[Setup], aim: Aim
) -> Candidate | None:
    """Returns the fastest placement in these setups that overdraws no shared memory."""
    if constraints.stages:
        return _fastest_with_given_stages(sizes, cluster, constraints, setups, aim)
    candidate = _fastest_split(sizes, cluster, constraints, setups, aim)
    if not candidate:
        return None
    divisions = shared_memory.divisions(Costs(sizes, cluster, candidate.placement.setup), candidate.placement)
    if not divisions:
        return candidate
    return _best(_fastest_of(sizes, divided, constraints, setups, aim) for divided in divisions)


def _fastest_split(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, setups: Sequence[Setup], aim: Aim
) -> Candidate | None:
    """Returns the fastest placement by each node's own limit. Large ubatches count only if the host has weights."""
    largest_usual = constraints.ubatch_size or DEFAULT_UBATCH
    usual = [setup for setup in setups if setup.ubatch_size <= largest_usual]
    large = [setup for setup in setups if setup.ubatch_size > largest_usual]
    candidate = block_split.fastest(_options(sizes, cluster, usual, aim))
    if not candidate:
        return None
    placement = candidate.placement
    if placement.setup.cpu_experts or cluster.host.name in placement.spans():
        return _best([candidate, block_split.fastest(_options(sizes, cluster, large, aim, finer=False))])
    return candidate


def _fastest_with_given_stages(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, setups: Sequence[Setup], aim: Aim
) -> Candidate | None:
    last = cluster.node(constraints.stages[-1][0])
    candidates = []
    for setup in setups:
        if setup.output is None and not last.remote:  # an output layer on a local device has a setup of its own
            continue
        costs = Costs(sizes, cluster, setup)
        placement = Placement(constraints.stages, setup)
        if holds(costs, placement):
            total_s = costs.in_company_s(placement) if aim is Aim.COMPANY else costs.times(placement).total_s
            candidates.append(Candidate(total_s, placement))
    return _best(candidates)


def _options(
    sizes: Sizes, cluster: Cluster, setups: Sequence[Setup], aim: Aim, finer: bool = True
) -> Iterator[block_split.Options]:
    """Yields the setups with their schedules.

    Only the smallest ubatch is tried with smaller pieces, since it takes the least memory and runs them as fast.
    """
    finer = finer and aim is not Aim.ROUGH_TURN and any(node.remote for node in cluster.others)
    smallest_ubatch = min((setup.ubatch_size for setup in setups), default=0)
    for setup in setups:
        costs = Costs(sizes, cluster, setup, Workload.short_reply(setup.context) if aim is Aim.SHORT_REPLY else None)
        pieces = costs.piece_sizes()
        if not finer or setup.ubatch_size > smallest_ubatch or setup.pipelined:
            pieces = pieces[:1]
        for company in costs.companies() if aim is Aim.COMPANY else [Company.NONE]:
            yield block_split.Options(costs, [Schedule(tokens, company) for tokens in pieces])


def _best(candidates: Iterable[Candidate | None]) -> Candidate | None:
    return min(filter(None, candidates), key=lambda each: each.total_s, default=None)
