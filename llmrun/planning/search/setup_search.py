"""Finds the fastest placement at a given context, by trying each setup: ubatch size, output device and so on."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from llmrun.config.context_params import DEFAULT_UBATCH
from llmrun.planning.search import block_split, shared_memory
from llmrun.planning.search.model_sizes import CELL_PADDING, Sizes
from llmrun.planning.search.placement import Candidate, Placement, PlacementConstraints, Setup
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.topology import Cluster

SMALLEST_UBATCH = 64
# Small ones take less memory, and let the last device start on a prompt while the others go on.
_UBATCHES = (DEFAULT_UBATCH, 256, 128, SMALLEST_UBATCH)
# Larger ones make other streams wait, and pay only where each ubatch has the host's weights sent to a GPU.
_OFFLOAD_UBATCHES = (1024, 2048)
_COARSE_EXPERT_COUNTS = 6


def fastest_at(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> Candidate | None:
    """Returns the fastest placement, or None if none fits.

    Where many numbers of blocks could have their experts in RAM, it tries a few, and then those around the best.
    """
    counts = _expert_counts(sizes, cluster, constraints, context)
    stride = math.ceil(len(counts) / _COARSE_EXPERT_COUNTS) if len(counts) > 2 * _COARSE_EXPERT_COUNTS else 1
    setups = _setups(sizes, cluster, constraints, context, {*counts[::stride], counts[-1]})
    best = _fastest_of(sizes, cluster, constraints, setups)
    if not best or stride == 1:
        return best
    setup = best.placement.setup
    nearby = [
        replace(setup, cpu_experts=count, pipelined=setup.pipelined and not count)
        for count in counts
        if abs(count - setup.cpu_experts) < stride
    ]
    return _fastest_of(sizes, cluster, replace(constraints, ubatch_size=setup.ubatch_size), nearby) or best


def any_fitting(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> Placement | None:
    """Returns some placement that fits, or None. It is quicker than `fastest_at`, and no timing changes its answer."""
    cluster = cluster.with_nominal_speeds()
    counts = _expert_counts(sizes, cluster, constraints, context)
    setups = _setups(sizes, cluster, constraints, context, {counts[0], counts[-1]})
    smallest_ubatch = min(setup.ubatch_size for setup in setups)
    for setup in setups:
        if setup.ubatch_size == smallest_ubatch and (candidate := _fastest_of(sizes, cluster, constraints, [setup])):
            return candidate.placement
    return None


def fits(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, context: int) -> bool:
    """Returns whether any placement fits."""
    return any_fitting(sizes, cluster, constraints, context) is not None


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
        if Costs(sizes, cluster, Setup(context, ubatch_size, None, count, sequences)).fits(cluster.host, 0, 0):
            most = count
    return range(most + 1)


def _fastest_of(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, setups: Sequence[Setup]
) -> Candidate | None:
    """Returns the fastest placement in these setups that overdraws no shared memory."""
    if constraints.stages:
        return _fastest_with_given_stages(sizes, cluster, constraints, setups)
    candidate = _fastest_split(sizes, cluster, constraints, setups)
    if not candidate:
        return None
    divisions = shared_memory.divisions(Costs(sizes, cluster, candidate.placement.setup), candidate.placement)
    if not divisions:
        return candidate
    return _best(_fastest_of(sizes, divided, constraints, setups) for divided in divisions)


def _fastest_split(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, setups: Sequence[Setup]
) -> Candidate | None:
    """Returns the fastest placement by each node's own limit. Large ubatches count only if the host has weights."""
    largest_usual = constraints.ubatch_size or DEFAULT_UBATCH
    usual = [setup for setup in setups if setup.ubatch_size <= largest_usual]
    large = [setup for setup in setups if setup.ubatch_size > largest_usual]
    candidate = block_split.fastest(Costs(sizes, cluster, setup) for setup in usual)
    if not candidate:
        return None
    placement = candidate.placement
    if placement.setup.cpu_experts or cluster.host.name in placement.spans():
        return _best([candidate, block_split.fastest(Costs(sizes, cluster, setup) for setup in large)])
    return candidate


def _fastest_with_given_stages(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, setups: Sequence[Setup]
) -> Candidate | None:
    last = cluster.node(constraints.stages[-1][0])
    candidates = []
    for setup in setups:
        if setup.output is None and not last.remote:  # an output layer on a local device has a setup of its own
            continue
        costs = Costs(sizes, cluster, setup)
        placement = Placement(constraints.stages, setup)
        each_fits = all(costs.allows(*holding) and costs.fits(*holding) for holding in costs.holdings(placement))
        if each_fits and not shared_memory.divisions(costs, placement):
            candidates.append(Candidate(costs.times(placement).total_s, placement))
    return _best(candidates)


def _best(candidates: Iterable[Candidate | None]) -> Candidate | None:
    return min(filter(None, candidates), key=lambda each: each.total_s, default=None)
