"""Says by how much a model doesn't fit, and what would make it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from llmrun.config.units import size
from llmrun.planning.search.choice import PlacementConstraints, contexts, costs_of, fits
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement_cost import Setup
from llmrun.planning.search.topology import Cluster, Node
from llmrun.types.layout import MAX_DEVICES
from llmrun.types.plans import DevicePlan, Quant

Q8_KV = "-ctk q8_0 -ctv q8_0"


def explain(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, q8_share: float) -> str:
    """`q8_share` is the size of a q8_0 KV pool over that of the one asked for. Every way out has been tried."""
    context = constraints.context or contexts(sizes.trained_context)[-1]
    kv_bytes = sum(block.state_bytes + block.kv_bytes_per_token * context for block in sizes.blocks)
    budgets = ", ".join(f"{node.name} {size(node.limit_bytes)}" for node in _holders(cluster))
    most = 2 * (sizes.weights_bytes + kv_bytes) + 2**33 + sizes.device_compute.bytes_for(context, 2048)

    def fits_with(cluster: Cluster) -> bool:
        return fits(sizes, cluster, constraints, context)

    host, least = cluster.host, Setup(context, constraints.ubatch_size or 64, None, constraints.cpu_experts or 0)
    if (needed := float(costs_of(sizes, cluster, least).bytes_on(host, 0, 0))) > host.limit_bytes:
        return (
            f"The model doesn't fit: {host.name} is short by {size(needed - host.limit_bytes)}. It needs "
            f"{size(needed)} even without blocks, for the embeddings{', experts' * bool(constraints.cpu_experts)} and "
            f"buffers, and has {size(host.limit_bytes)}. Free some RAM, raise its cap (--memory), or take a smaller "
            "quant or a shorter context (-c)."
        )

    roomiest = max(_holders(cluster), key=lambda node: node.limit_bytes)
    short = _least(lambda more: fits_with(_enlarged(cluster, roomiest, more)), most)
    ways = [f"{size(short)} more on {roomiest.name}, by freeing memory or raising its cap (--memory)"]
    cut = _least(lambda cut: fits(sizes, cluster, constraints, context - 256 * math.ceil(cut)), (context - 1) // 256, 1)
    if cut < math.inf:
        ways.append(f"a shorter context: -c {context - 256 * math.ceil(cut)}")
    elif context > 256:
        ways.append("a shorter context (-c) is not enough alone")
    if q8_share < 1 and kv_bytes:
        enough = fits(sizes.scaled(kv=q8_share), cluster, constraints, context)
        ways.append(f"q8_0 KV ({Q8_KV}) saves {size(kv_bytes * (1 - q8_share))}{', not enough alone' * (not enough)}")
    if (share := 1 - _least(lambda less: fits(sizes.scaled(1 - less), cluster, constraints, context), 0.9, 0.01)) > 0:
        ways.append(f"a smaller quant, of {size(sizes.weights_bytes * share)} at most")
    if len(cluster.others) < MAX_DEVICES:
        room = _least(lambda room: fits_with(cluster.with_nodes(Node("", room, remote=True))), most)
        ways.append(f"another worker (`llmrun worker` there, then `llmrun pair`), with a budget of {size(room)}")
    if not cluster.host_takes_blocks and fits_with(replace(cluster, host_takes_blocks=True)):
        ways.append(f"letting {host.name} hold a part: add it to -dev")
    if (
        cluster.host_takes_blocks
        and host.cap_bytes > host.room_bytes
        and fits(sizes.scaled(0), cluster, constraints, context)
    ):
        ways.append("-ngl 0, which reads the weights from the disk as they are needed, and is very slow")
    return _message(
        f"with a context of {context} it is short by {size(short)}. Its weights take {size(sizes.weights_bytes)} "
        f"and its KV {size(kv_bytes)}, and each device needs buffers too. The budgets are {budgets}",
        ways,
    )


def explain_by_hand(over: Sequence[DevicePlan], context: int, fitting_context: int | None, q8_share: float) -> str:
    """For a placement that is the user's. `over` has the devices that exceed their budgets."""
    ways = [f"a shorter context: -c {fitting_context}" if fitting_context else "a shorter context (-c) is not enough"]
    if q8_share < 1:
        savings = ", ".join(f"{size(each.kv_bytes * (1 - q8_share))} on {each.name}" for each in over)
        ways.append(f"q8_0 KV ({Q8_KV}) saves {savings}")
    if (cut := max((each.used_bytes - each.budget_bytes) / max(1, each.weights_bytes) for each in over)) < 0.9:
        ways.append(f"a smaller quant, by {math.ceil(cut * 100)}%")
    ways.append("another worker, or leaving the placement to llmrun")
    shortfalls = (
        f"{each.name} is short by {size(each.used_bytes - each.budget_bytes)}: it would hold {size(each.used_bytes)}, "
        f"and its budget is {size(each.budget_bytes)}"
        for each in over
    )
    return _message(f"placed like this with a context of {context}, {'; '.join(shortfalls)}", ways)


def list_quants(quants: Sequence[Quant]) -> str:
    """Lines to follow `explain`."""
    fitting = "".join(
        f"\n  - {each.name}, {size(each.file_bytes)}, with a context of {each.context}" for each in quants if each.fits
    )
    if fitting:
        return f"\nThese quants of the repository should fit; add :QUANT to its name:{fitting}"
    return "\nNone of the repository's quants fits." if quants else ""


def _message(what: str, ways: Sequence[str]) -> str:
    return f"The model doesn't fit: {what}. Ways out:" + "".join(f"\n  - {way}" for way in ways)


def _holders(cluster: Cluster) -> tuple[Node, ...]:
    return cluster.nodes if cluster.host_takes_blocks else cluster.others


def _enlarged(cluster: Cluster, node: Node, more: float) -> Cluster:
    sharing = [each for each in cluster.nodes if each is node or (node.pool and each.pool == node.pool)]
    enlarged = [replace(each, room_bytes=each.room_bytes + more) for each in sharing]
    return cluster.with_nodes(
        *enlarged, replace(node, room_bytes=node.room_bytes + more, cap_bytes=node.cap_bytes + more)
    )


def _least(enough: Callable[[float], bool], most: float, step: float = 0) -> float:
    """An amount that is enough, and within a step or 2% of the least; infinite if even the most isn't."""
    if not enough(most):
        return math.inf
    low, high = 0.0, most
    while high - low > (step or max(0.02 * high, 2**13)):
        middle = (low + high) / 2 if low or step else high / 8
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
