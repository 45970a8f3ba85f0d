"""Explains a placement: its predicted speed, why it leaves a device out, and how other quants would do."""

from collections.abc import Iterator
from dataclasses import replace

from llmrun.config.units import duration, size
from llmrun.planning.search.choice import choose
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Placement, PlacementConstraints
from llmrun.planning.search.placement_cost import Costs, Workload
from llmrun.planning.search.topology import Cluster, Node
from llmrun.types.plans import Predicted, PredictedTurn, Quant

_SHORT_CHAT = Workload(prompt_tokens=32, reply_tokens=128)
_PROMPT_ONLY = Workload(prompt_tokens=512, reply_tokens=1)
_CLEARLY_FASTER = 0.95  # more than the penalty for a worker would explain
_LEAST_SHOWN_TOKEN_S = 5e-5  # a smaller cost is given for the whole turn instead


def predict(sizes: Sizes, cluster: Cluster, placement: Placement) -> Predicted:
    """Returns the placement's speeds for one request at a time."""
    typical = Workload.typical(placement.setup.context)
    chat = Costs(sizes, cluster, placement.setup, _SHORT_CHAT).times(placement)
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

    The placement is compared with the best one that gives this node some of another's blocks.
    """
    pipelined = placement.setup.pipelined and not node.remote  # a worker would end it
    costs = Costs(sizes, cluster, replace(placement.setup, pipelined=pipelined))
    variants = [costs.times(variant) for variant in _variants_with(node, costs, placement)]
    if not variants:
        needed_bytes = min(float(costs.bytes_on(node, block, block + 1)) for block in range(len(sizes.blocks)))
        if node.room_bytes < node.cap_bytes:
            needed_bytes += float(costs.graph_cache_bytes(node, 0, 1))
        return f"has {size(node.limit_bytes)} to give, and a block with its KV and buffers needs {size(needed_bytes)}"

    chosen = Costs(sizes, cluster, placement.setup).times(placement)
    best = min(variants, key=lambda each: each.total_s)
    if node.memory_pool and best.total_s < chosen.total_s * _CLEARLY_FASTER:
        return "shares its memory with a device that is used"
    if best.total_s <= chosen.total_s:
        return f"would save only {duration(chosen.total_s - best.total_s)} of a turn of {duration(chosen.total_s)}"
    added_per_token_s = best.per_token_s - chosen.per_token_s
    if added_per_token_s >= _LEAST_SHOWN_TOKEN_S:
        return f"adds {duration(added_per_token_s)} a token, and the model fits without it"
    return f"adds {duration(best.total_s - chosen.total_s)} to a turn, and the model fits without it"


def _variants_with(node: Node, costs: Costs, placement: Placement) -> Iterator[Placement]:
    """Yields the placements in which the node takes over some or all of one stage's blocks, from its start."""
    spans = placement.spans()
    for index, (name, held) in enumerate(placement.stages):
        start, _ = spans[name]
        for taken in range(1, held + 1):
            if costs.fits(node, start, start + taken):
                rest = [(name, held - taken)] if taken < held else []
                stages = (*placement.stages[:index], (node.name, taken), *rest, *placement.stages[index + 1 :])
                yield replace(placement, stages=stages)
