"""A placement's predicted speed, and why it leaves a device out."""

from dataclasses import replace

from llmrun.config.units import duration, size
from llmrun.planning.search.choice import PlacementConstraints, choose, costs_of
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement_cost import Costs, Placement, Workload
from llmrun.planning.search.topology import Cluster, Node
from llmrun.types.plans import Predicted, PredictedTurn, Quant


def predict(sizes: Sizes, cluster: Cluster, placement: Placement) -> Predicted:
    chat, prompt, typical = (Workload(32, 128), Workload(512, 1), Workload.typical(placement.setup.context))
    short, filled, turn = (
        Costs(sizes, cluster, placement.setup, each).times(placement) for each in (chat, prompt, typical)
    )
    return Predicted(
        1 / short.per_token_s,
        prompt.prompt_tokens / filled.first_token_s,
        PredictedTurn(typical.prompt_tokens, typical.reply_tokens, turn.first_token_s, 1 / turn.per_token_s),
    )


def quant(name: str, file_bytes: int, sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints) -> Quant:
    """An estimate for another file of the same model, from its size alone."""
    sizes = sizes.scaled(weights=file_bytes / sizes.weights_bytes)
    if not (placement := choose(sizes, cluster, constraints)):
        return Quant(name, file_bytes, fits=False)
    return Quant(
        name, file_bytes, True, placement.setup.context, predict(sizes, cluster, placement).decode_tokens_per_s
    )


def why_unused(sizes: Sizes, cluster: Cluster, placement: Placement, node: Node) -> str:
    """It is compared with the best placement that gives this node some of another's blocks."""
    costs = costs_of(sizes, cluster, placement.setup)
    variants = []
    for at, (name, held) in enumerate(placement.stages):
        for count in range(1, held + 1):
            rest = ((name, held - count),) * (count < held)
            stages = (*placement.stages[:at], (node.name, count), *rest, *placement.stages[at + 1 :])
            start = placement.spans()[name][0]
            if costs.fits(node, start, start + count):
                variants.append(costs.times(replace(placement, stages=stages)))
    if not variants:
        needed = min(float(costs.bytes_on(node, block, block + 1)) for block in range(len(sizes.blocks)))
        needed += float(costs.graph_cache_bytes(node, 0, 1)) * (node.room_bytes < node.cap_bytes)
        return f"has {size(node.limit_bytes)} to give, and a block with its KV and buffers needs {size(needed)}"
    chosen, best = costs.times(placement), min(variants, key=lambda each: each.total_s)
    if best.total_s <= chosen.total_s:
        if node.pool and best.total_s < chosen.total_s * 0.95:
            return "shares its memory with a device that is used"
        return f"would save only {duration(chosen.total_s - best.total_s)} of a turn of {duration(chosen.total_s)}"
    if (more_s := best.per_token_s - chosen.per_token_s) >= 5e-5:
        return f"adds {duration(more_s)} a token, and the model fits without it"
    return f"adds {duration(best.total_s - chosen.total_s)} to a turn, and the model fits without it"
