"""Explains a placement: its predicted speed, why it leaves a device out, and how other quants would do."""

from collections.abc import Iterator
from dataclasses import replace

from llmrun.config.units import duration, size
from llmrun.planning.search import shared_memory
from llmrun.planning.search.choice import choose
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Placement, PlacementConstraints, Stages
from llmrun.planning.search.placement_cost import SHORT_CHAT, Costs, Workload
from llmrun.planning.search.topology import Cluster, Node
from llmrun.types.plans import Predicted, PredictedTurn, Quant

_PROMPT_ONLY = Workload(prompt_tokens=512, reply_tokens=1)
_CLEARLY_FASTER = 0.95  # more than the penalty for a worker would explain
_LEAST_SHOWN_TOKEN_S = 5e-5  # a smaller cost is given for the whole turn instead


def predict(sizes: Sizes, cluster: Cluster, placement: Placement) -> Predicted:
    """Returns the placement's speeds for one request at a time."""
    typical = Workload.typical(placement.setup.context)
    chat = Costs(sizes, cluster, placement.setup, SHORT_CHAT).times(placement)
    prompt = Costs(sizes, cluster, placement.setup, _PROMPT_ONLY).times(placement)
    turn = Costs(sizes, cluster, placement.setup, typical).times(placement)
    return Predicted(
        decode_tokens_per_s=1 / chat.per_token_s,
        prefill_tokens_per_s=_PROMPT_ONLY.prompt_tokens / prompt.first_token_s,
        turn=PredictedTurn(typical.prompt_tokens, typical.reply_tokens, turn.first_token_s, 1 / turn.per_token_s),
    )


def estimate_quant(
    name: str, file_bytes: int, sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints
) -> Quant:
    """Returns whether another file of the same model would fit, and how well, judging by its size alone."""
    sizes = sizes.scaled(weights=file_bytes / sizes.weights_bytes)
    # More sequences would change neither the context nor the speed, so they aren't searched for.
    placement = choose(sizes, cluster, replace(constraints, sequences=constraints.sequences_for(sizes)))
    if not placement:
        return Quant(name, file_bytes, fits=False)
    tokens_per_s = predict(sizes, cluster, placement).decode_tokens_per_s
    return Quant(name, file_bytes, fits=True, context=placement.setup.context, decode_tokens_per_s=tokens_per_s)


def why_unused(sizes: Sizes, cluster: Cluster, placement: Placement, node: Node) -> str:
    """Returns why the node is left out, as words to follow its name.

    The placement is compared with the best one that gives this node some of the others' blocks.
    """
    pipelined = placement.setup.pipelined and not node.remote  # a worker would end it
    costs = Costs(sizes, cluster, replace(placement.setup, pipelined=pipelined))
    variants = list(_variants_with(node, costs, placement))
    if not variants:
        needed_bytes = min(float(costs.bytes_on(node, block, block + 1)) for block in range(len(sizes.blocks)))
        if node.room_bytes < node.cap_bytes:
            needed_bytes += float(costs.graph_cache_bytes(node, 0, 1))
        return f"has {size(node.limit_bytes)} to give, and a block with its KV and buffers needs {size(needed_bytes)}"

    chosen_costs = Costs(sizes, cluster, placement.setup)
    chosen = chosen_costs.times(placement)
    variant = min(variants, key=lambda each: costs.times(each).total_s)
    best = costs.times(variant)
    if best.total_s < chosen.total_s * _CLEARLY_FASTER:
        if shared_memory.divisions(costs, variant):
            return "shares its memory with a device that is used"
        if costs.in_company_s(variant) > chosen_costs.in_company_s(placement) * _CLEARLY_FASTER:
            saved = duration(chosen.total_s - best.total_s)
            return f"would save {saved} of one user's turn, but little or nothing with several users"
    if best.total_s <= chosen.total_s:
        return f"would save only {duration(chosen.total_s - best.total_s)} of a turn of {duration(chosen.total_s)}"
    added_per_token_s = best.per_token_s - chosen.per_token_s
    if added_per_token_s >= _LEAST_SHOWN_TOKEN_S:
        return f"adds {duration(added_per_token_s)} a token, and the model fits without it"
    return f"adds {duration(best.total_s - chosen.total_s)} to a turn, and the model fits without it"


def _variants_with(node: Node, costs: Costs, placement: Placement) -> Iterator[Placement]:
    """Yields the placements in which the node takes over as many of the others' blocks as it can hold, or fewer."""
    cluster = costs.cluster
    for stages in _handovers(node.name, placement.stages):
        used = [(name, count) for name, count in stages if count]
        # As in the search, the host comes first, and workers last.
        used.sort(key=lambda stage: (cluster.node(stage[0]).remote, stage[0] != cluster.host.name))
        variant = replace(placement, stages=tuple(used))
        if costs.fits(node, *variant.spans()[node.name]):
            yield variant


def _handovers(taker: str, stages: Stages) -> Iterator[Stages]:
    """Yields the stages with a new one that takes blocks from any one of them, or from all in proportion."""
    for index, (name, held) in enumerate(stages):
        for taken in range(1, held + 1):
            yield (*stages[:index], (taker, taken), (name, held - taken), *stages[index + 1 :])
    given = dict(stages)
    left = dict(stages)
    for taken in range(1, sum(given.values())):
        left[max(left, key=lambda name: left[name] / max(1, given[name]))] -= 1
        yield ((taker, taken), *left.items())
