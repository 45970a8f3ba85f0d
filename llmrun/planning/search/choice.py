"""Chooses a placement: first its context and sequences, without timings, and then the rest, by measured speeds."""

from dataclasses import replace

from llmrun.planning.search.context_length import choose_context
from llmrun.planning.search.leftover_memory import with_more_sequences
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Placement, PlacementConstraints
from llmrun.planning.search.setup_search import fastest_at
from llmrun.planning.search.topology import Cluster

# The share of a turn that a worker must save. It makes loads longer and failures likelier, and timings are rough.
_WORKER_PENALTY = 0.04


def choose(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints) -> Placement | None:
    """Returns the placement to use, or None if nothing fits.

    Timings change neither its context, nor its sequences, nor that one fits.
    """
    fitting = choose_context(sizes, cluster, constraints)
    if not fitting:
        return None
    fitting = with_more_sequences(fitting, sizes, cluster, constraints) or fitting
    constraints = replace(constraints, sequences=fitting.setup.sequences)
    context = fitting.setup.context
    fastest = fastest_at(sizes, cluster, constraints, context)
    if not fastest:  # with many devices or a shared memory the search isn't exhaustive, and speeds guide it
        return fitting
    if any(cluster.node(name).remote for name, _ in fastest.placement.stages):
        penalty_s = _WORKER_PENALTY * fastest.total_s
        workers = [replace(node, penalty_s=penalty_s) for node in cluster.others if node.remote]
        fastest = fastest_at(sizes, cluster.with_nodes(*workers), constraints, context) or fastest
    return fastest.placement
