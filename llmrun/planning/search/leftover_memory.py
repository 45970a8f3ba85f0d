"""Spends the memory that a placement leaves over on slots and spare sequences. As for the context, no timing counts."""

import functools
from dataclasses import replace

from llmrun.config.context_params import DEFAULT_UBATCH
from llmrun.config.sequences import Sequences
from llmrun.planning.search.context_length import growing_clusters
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Candidate, Placement, PlacementConstraints
from llmrun.planning.search.sequence_count import choose_sequences, sequences_take_memory
from llmrun.planning.search.setup_search import fastest_at, fits
from llmrun.planning.search.topology import Cluster

_MAX_SLOWDOWN = 1.01  # of a turn at nominal speeds, as by a smaller ubatch or a less even split


def with_more_sequences(
    fitting: Placement, sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints
) -> Placement | None:
    """Returns a placement at the context of `fitting`, which `choose_context` gave, with the chosen sequences.

    They are the most that take no weights off the GPUs, need no further worker, and hardly slow a turn.
    """
    if constraints.sequences or not sequences_take_memory(sizes):
        return fitting
    context = fitting.setup.context
    needed = _needed_part(fitting, sizes, cluster, constraints).with_nominal_speeds()

    @functools.cache
    def fastest_with(sequences: Sequences) -> Candidate | None:
        return fastest_at(sizes, needed, replace(constraints, sequences=sequences), context)

    baseline = fastest_with(fitting.setup.sequences)
    if not baseline:
        return None
    baseline_gpu_bytes = _weights_on_gpus(sizes, needed, baseline.placement)

    def costs_nothing(sequences: Sequences) -> bool:
        candidate = fastest_with(sequences)
        if not candidate or candidate.total_s > baseline.total_s * _MAX_SLOWDOWN:
            return False
        return _weights_on_gpus(sizes, needed, candidate.placement) >= baseline_gpu_bytes

    def kv_bytes(sequences: Sequences) -> float:
        return sizes.kv_bytes(context, constraints.ubatch_size or DEFAULT_UBATCH, sequences.total)

    chosen = fastest_with(choose_sequences(constraints.sequence_limits, sizes, kv_bytes, costs_nothing))
    return chosen.placement if chosen else None


def _needed_part(fitting: Placement, sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints) -> Cluster:
    """Returns the cluster without the workers that the model can do without at the fewest sequences."""
    if constraints.context:  # `fitting` was then sought among all the workers
        parts = growing_clusters(cluster, constraints)
        part = next((each for each in parts if fits(sizes, each, constraints, fitting.setup.context)), cluster)
        return replace(part, host_takes_blocks=cluster.host_takes_blocks)
    used = fitting.spans()
    return replace(cluster, others=tuple(node for node in cluster.others if not node.remote or node.name in used))


def _weights_on_gpus(sizes: Sizes, cluster: Cluster, placement: Placement) -> int:
    gpus = {node.name for node in cluster.others if not node.is_cpu}
    total_bytes = round(sizes.output.weights_bytes) if placement.output in gpus else 0
    for name, (start, end) in placement.spans().items():
        if name not in gpus:
            continue
        total_bytes += sum(round(block.weights_bytes) for block in sizes.blocks[start:end])
        with_experts = sizes.blocks[max(start, placement.setup.cpu_experts) : end]
        total_bytes += sum(round(block.expert_bytes) for block in with_experts)
    return total_bytes
