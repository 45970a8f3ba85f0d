"""Writes the error for a model that doesn't fit: by how much it is short, and what would make it fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llmrun.config.units import GIB, KIB, MIB, size
from llmrun.planning.search.budgets import unshared_bytes
from llmrun.planning.search.context_length import contexts
from llmrun.planning.search.memory_cost import MemoryCosts
from llmrun.planning.search.model_sizes import CELL_PADDING, Sizes
from llmrun.planning.search.placement import PlacementConstraints, Setup
from llmrun.planning.search.sequence_count import last_that
from llmrun.planning.search.setup_search import SMALLEST_UBATCH, fits
from llmrun.planning.search.topology import Cluster, Node
from llmrun.types.layout import MAX_DEVICES
from llmrun.types.plans import DevicePlan, Quant

Q8_KV = "-ctk q8_0 -ctv q8_0"
_MOST_QUANT_SAVING = 0.9  # no quant is smaller than a tenth of another


def explain(sizes: Sizes, cluster: Cluster, constraints: PlacementConstraints, q8_share: float) -> str:
    """Returns the message for a model that the search can't place. Each remedy's figure is found by trying it.

    `q8_share` is the size of a q8_0 KV cache over that of the one asked for.
    """
    context = constraints.context or contexts(sizes.trained_context)[-1]
    return _Shortfall(sizes, cluster, constraints, context, q8_share).message()


def fewer_slots(parallel: int | None, fits_with: Callable[[int], bool]) -> str | None:
    """Returns the remedy of a lower -np, or None unless the user has asked for several slots."""
    if not parallel or parallel == 1:
        return None
    if not fits_with(1):
        return "fewer slots (-np) are not enough alone"
    return f"fewer slots: -np {last_that(fits_with, range(2, parallel)) or 1}"


def explain_by_hand(
    over: Sequence[DevicePlan], context: int, fitting_context: int | None, slots_remedy: str | None, q8_share: float
) -> str:
    """Returns the message for a placement by hand. `over` has the devices that exceed their budgets."""
    remedies = [slots_remedy] if slots_remedy else []
    if fitting_context:
        remedies.append(f"a shorter context: -c {fitting_context}")
    else:
        remedies.append("a shorter context (-c) is not enough")
    if q8_share < 1:
        savings = ", ".join(f"{size(each.kv_bytes * (1 - q8_share))} on {each.name}" for each in over)
        remedies.append(f"q8_0 KV ({Q8_KV}) saves {savings}")
    if caches := [f"{size(each.moe_cache_bytes)} of {each.name}" for each in over if each.moe_cache_bytes]:
        remedies.append(f"a smaller MoE cache (--moe-cache-mib), which takes {', '.join(caches)}")
    needed_saving = max((each.used_bytes - each.budget_bytes) / max(1, each.weights_bytes) for each in over)
    if needed_saving < _MOST_QUANT_SAVING:
        remedies.append(f"a smaller quant, by {math.ceil(needed_saving * 100)}%")
    remedies.append("another worker, or leaving the placement to llmrun")
    shortfalls = (
        f"{each.name} is short by {size(each.used_bytes - each.budget_bytes)}: it would hold {size(each.used_bytes)}, "
        f"and its budget is {size(each.budget_bytes)}"
        for each in over
    )
    return _message(f"placed like this with a context of {context}, {'; '.join(shortfalls)}", remedies)


def list_quants(quants: Sequence[Quant]) -> str:
    """Returns lines to follow `explain`, which say which of a repository's quants would fit."""
    if not quants:
        return ""
    fitting = "".join(
        f"\n  - {each.name}, {size(each.file_bytes)}, with a context of {each.context}" for each in quants if each.fits
    )
    if fitting:
        return f"\nThese quants of the repository should fit; add :QUANT to its name:{fitting}"
    return "\nNone of the repository's quants fits."


@dataclass(frozen=True)
class _Shortfall:
    """A model that doesn't fit at this context. A remedy's method returns its words, or None if it doesn't apply."""

    sizes: Sizes
    cluster: Cluster
    constraints: PlacementConstraints
    context: int
    q8_share: float

    def message(self) -> str:
        if message := self._host_too_small():
            return message
        holders = self.cluster.nodes if self.cluster.host_takes_blocks else self.cluster.others
        for largest in sorted(holders, key=lambda node: -node.limit_bytes):
            short_bytes = self._missing_bytes(largest)
            if short_bytes < math.inf:  # no amount of RAM helps a GPU that is too small for its MoE cache
                break
        remedies = [
            f"{size(short_bytes)} more on {largest.name}, by freeing memory or raising its cap (--memory)",
            fewer_slots(self.constraints.sequence_limits.parallel, self._fits_with_slots),
            self._shorter_context(),
            self._q8_kv(),
            self._smaller_moe_cache(),
            self._smaller_quant(),
            self._another_worker(),
            self._blocks_on_host(),
            self._weights_from_disk(),
        ]
        budgets = ", ".join(f"{node.name} {size(node.limit_bytes)}" for node in holders)
        return _message(
            f"with a context of {self.context} it is short by {size(short_bytes)}. Its weights take "
            f"{size(self.sizes.weights_bytes)} and its KV {size(self._kv_bytes)}, and each device needs buffers too. "
            f"The budgets are {budgets}{_overlaps(holders)}",
            [remedy for remedy in remedies if remedy],
        )

    @property
    def _kv_bytes(self) -> float:
        return self._kv_bytes_of(self.sizes)

    def _kv_bytes_of(self, sizes: Sizes) -> float:
        ubatch_size = self.constraints.ubatch_size or SMALLEST_UBATCH
        return sizes.kv_bytes(self.context, ubatch_size, self.constraints.sequences_for(sizes).total)

    @property
    def _ample_bytes(self) -> float:
        """More than any one device could need for the whole model."""
        compute_bytes = self.sizes.device_compute.bytes_for(self.context, ubatch_size=2048)
        return 2 * (self.sizes.weights_bytes + self._kv_bytes) + 8 * GIB + compute_bytes

    def _fits_on(self, cluster: Cluster) -> bool:
        return fits(self.sizes, cluster, self.constraints, self.context)

    def _missing_bytes(self, node: Node) -> float:
        return _least(lambda more: self._fits_on(_enlarged(self.cluster, node, more)), self._ample_bytes)

    def _fits_with_slots(self, parallel: int) -> bool:
        limits = replace(self.constraints.sequence_limits, parallel=parallel)
        return fits(self.sizes, self.cluster, replace(self.constraints, sequence_limits=limits), self.context)

    def _fits_scaled(self, weights: float = 1, kv: float = 1) -> bool:
        return fits(self.sizes.scaled(weights, kv), self.cluster, self.constraints, self.context)

    def _host_too_small(self) -> str | None:
        """Returns the whole message if the host lacks room even without blocks, since no other device helps then."""
        host = self.cluster.host
        cpu_experts = self.constraints.cpu_experts or 0
        ubatch_size = self.constraints.ubatch_size or SMALLEST_UBATCH
        smallest = Setup(self.context, ubatch_size, None, cpu_experts, self.constraints.sequences_for(self.sizes))
        needed_bytes = float(MemoryCosts(self.sizes, self.cluster, smallest).bytes_on(host, 0, 0))
        if needed_bytes <= host.limit_bytes:
            return None
        contents = "the embeddings, experts and buffers" if cpu_experts else "the embeddings and buffers"
        return (
            f"The model doesn't fit: {host.name} is short by {size(needed_bytes - host.limit_bytes)}. It needs "
            f"{size(needed_bytes)} even without blocks, for {contents}, and has {size(host.limit_bytes)}. "
            "Free some RAM, raise its cap (--memory), or take a smaller quant or a shorter context (-c)."
        )

    def _shorter_context(self) -> str | None:
        def shortened(steps: float) -> int:
            return self.context - CELL_PADDING * math.ceil(steps)

        def fits_shortened(steps: float) -> bool:
            return fits(self.sizes, self.cluster, self.constraints, shortened(steps))

        steps = _least(fits_shortened, (self.context - 1) // CELL_PADDING, precision=1)
        if steps < math.inf:
            return f"a shorter context: -c {shortened(steps)}"
        return "a shorter context (-c) is not enough alone" if self.context > CELL_PADDING else None

    def _q8_kv(self) -> str | None:
        saved_bytes = self._kv_bytes - self._kv_bytes_of(self.sizes.scaled(kv=self.q8_share))
        if saved_bytes <= 0:
            return None
        remedy = f"q8_0 KV ({Q8_KV}) saves {size(saved_bytes)}"
        return remedy if self._fits_scaled(kv=self.q8_share) else f"{remedy}, not enough alone"

    def _smaller_moe_cache(self) -> str | None:
        def fits_with(mebibytes: int) -> bool:
            sizes = replace(self.sizes, moe_cache_bytes=mebibytes * MIB)
            return fits(sizes, self.cluster, self.constraints, self.context)

        if not self.sizes.moe_cache_bytes:
            return None
        if not fits_with(0):
            return "a smaller MoE cache (--moe-cache-mib) is not enough alone"
        mebibytes = last_that(fits_with, range(1, int(self.sizes.moe_cache_bytes // MIB)))
        return f"a smaller MoE cache: --moe-cache-mib {mebibytes or 0}"

    def _smaller_quant(self) -> str | None:
        saving = _least(lambda saving: self._fits_scaled(weights=1 - saving), _MOST_QUANT_SAVING, precision=0.01)
        if saving == math.inf:
            return None
        return f"a smaller quant, of {size(self.sizes.weights_bytes * (1 - saving))} at most"

    def _another_worker(self) -> str | None:
        if len(self.cluster.others) >= MAX_DEVICES:
            return None

        def fits_with_worker(room_bytes: float) -> bool:
            return self._fits_on(self.cluster.with_nodes(Node("", room_bytes, remote=True)))

        room_bytes = _least(fits_with_worker, self._ample_bytes)
        return f"another worker (`llmrun worker` there, then `llmrun pair`), with a budget of {size(room_bytes)}"

    def _blocks_on_host(self) -> str | None:
        if not self.cluster.host_takes_blocks and self._fits_on(replace(self.cluster, host_takes_blocks=True)):
            return f"letting {self.cluster.host.name} hold a part: add it to -dev"
        return None

    def _weights_from_disk(self) -> str | None:
        if self.sizes.moe_cache_bytes:  # the cache is refused with -ngl 0
            return None
        host = self.cluster.host
        limited_by_ram = host.cap_bytes > host.room_bytes  # a cap holds for mapped weights too
        if self.cluster.host_takes_blocks and limited_by_ram and self._fits_scaled(weights=0):
            return "-ngl 0, which reads the weights from the disk as they are needed, and is very slow"
        return None


def _message(problem: str, remedies: Sequence[str]) -> str:
    return f"The model doesn't fit: {problem}. Ways out:" + "".join(f"\n  - {remedy}" for remedy in remedies)


def _overlaps(nodes: Sequence[Node]) -> str:
    """Returns a clause for each memory that is smaller than the budgets that draw on it."""
    clauses = ""
    for pool in dict.fromkeys(node.memory_pool for node in nodes if node.memory_pool):
        members = [node for node in nodes if node.memory_pool == pool]
        shared_bytes = min(node.room_bytes for node in members)
        total_bytes = shared_bytes + sum(unshared_bytes(node, members) for node in members)
        if len(members) > 1 and total_bytes < sum(node.limit_bytes for node in members):
            clauses += f", but {' and '.join(node.name for node in members)} have only {size(total_bytes)} between them"
    return clauses


def _enlarged(cluster: Cluster, node: Node, more_bytes: float) -> Cluster:
    """Returns the cluster with more room and a higher cap on one node. Those that share its memory gain the room."""
    sharing = [each for each in cluster.nodes if node.memory_pool and each.memory_pool == node.memory_pool]
    return cluster.with_nodes(
        *(replace(each, room_bytes=each.room_bytes + more_bytes) for each in sharing),
        replace(node, room_bytes=node.room_bytes + more_bytes, cap_bytes=node.cap_bytes + more_bytes),
    )


def _least(is_enough: Callable[[float], bool], most: float, precision: float | None = None) -> float:
    """Returns the least amount that is enough, found by bisection, or infinity if even the most isn't.

    The result exceeds the least by no more than `precision`. Without one, the amount is in bytes, and is within 2%.
    """
    if not is_enough(most):
        return math.inf
    low = 0.0
    high = most
    while high - low > (precision or max(0.02 * high, 8 * KIB)):
        # A number of bytes may be orders of magnitude below the most, so it first comes down in larger strides.
        middle = high / 8 if precision is None and low == 0 else (low + high) / 2
        if is_enough(middle):
            high = middle
        else:
            low = middle
    return high
