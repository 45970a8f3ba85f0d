"""Chooses the context, from the devices' memory and their kinds alone.

Timings play no part. They vary severalfold on a busy machine, and the context decides which prompts are accepted and
whether another model fits beside this one. The sequences are the fewest, since more of them must not cost any context.

The model first gets the workers that it needs for `USEFUL_CONTEXT`. The context is then the longest that would hardly
slow a turn on those devices, if each had the nominal speed of its kind. A longer context never brings in another
worker, since that one may in fact be far slower than nominal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmrun.config.context_params import LONGEST_CHOSEN_CONTEXT
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Placement, PlacementConstraints
from llmrun.planning.search.setup_search import any_fitting, fastest_at
from llmrun.planning.search.topology import Cluster

USEFUL_CONTEXT = 4096  # a shorter one is chosen only where nothing else fits
_CONTEXTS = (LONGEST_CHOSEN_CONTEXT, 24576, 16384, 12288, 8192, 6144, USEFUL_CONTEXT, 3072, 2048, 1024, 512)
_MAX_SLOWDOWN = 1.05  # of a turn at nominal speeds, for a context beyond the useful one


def contexts(trained_context: int) -> list[int]:
    """Returns the contexts to choose from, longest first. A `trained_context` of 0 sets no limit."""
    return sorted({min(each, trained_context or each) for each in _CONTEXTS}, reverse=True)


def choose_context(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints) -> Placement | None:
    """Returns a placement that has the chosen context and shows that it fits, or None if no context does.

    A context that the user has set is never changed.
    """
    if constraints.context:
        return any_fitting(sizes, cluster, constraints, constraints.context)
    choices = contexts(sizes.trained_context)
    longer = [each for each in choices if each > USEFUL_CONTEXT]
    useful, *shorter = choices[len(longer) :]
    for part in growing_clusters(cluster, constraints):
        if placement := any_fitting(sizes, part, constraints, useful):
            needed = replace(part, host_takes_blocks=cluster.host_takes_blocks)
            return _longest_without_slowdown(sizes, needed, constraints, longer) or placement
    for context in shorter:
        if placement := any_fitting(sizes, cluster, constraints, context):
            return placement
    return None


def growing_clusters(cluster: Cluster, constraints: PlacementConstraints) -> Iterator[Cluster]:
    """Yields ever larger parts of the cluster, and last the whole.

    They gain this machine's GPUs, each worker's GPU, this machine's CPU and each worker's CPU, in that order. Larger
    workers come first, so that few are needed.
    """
    if constraints.stages:  # the user has chosen the devices
        yield cluster
        return
    workers = sorted((node for node in cluster.others if node.remote), key=lambda node: -node.limit_bytes)
    order = [
        *(node for node in workers if not node.is_cpu),
        cluster.host,
        *(node for node in workers if node.is_cpu),
    ]
    for count in range(len(order) + 1):
        added = order[:count]
        others = tuple(node for node in cluster.others if not node.remote or node in added)
        host_takes_blocks = cluster.host_takes_blocks and cluster.host in added
        if others or host_takes_blocks:
            yield replace(cluster, others=others, host_takes_blocks=host_takes_blocks)


def _longest_without_slowdown(
    sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, longer: Sequence[int]
) -> Placement | None:
    """Returns a placement at the first of these contexts that costs next to no speed, or None.

    A longer context slows a turn by pushing weights to a slower device, or by leaving room for only a small ubatch.
    """
    if not longer:
        return None
    cluster = cluster.with_nominal_speeds()
    baseline = fastest_at(sizes, cluster, constraints, USEFUL_CONTEXT)
    if not baseline:
        return None
    for context in longer:
        candidate = fastest_at(sizes, cluster, constraints, context)
        if candidate and candidate.total_s <= baseline.total_s * _MAX_SLOWDOWN:
            return candidate.placement
    return None
