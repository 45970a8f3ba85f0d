"""Predicts what a placement costs in time and in memory.

A token passes the devices one after another, so decoding takes the sum of their times. In prefill, llama.cpp hands
the last device a ubatch and goes on to the next without waiting, so that device alone overlaps with the others.
Between local GPUs that takes llama.cpp's pipeline parallelism, which costs memory and rules out any tensor override.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmrun.planning.search.model_sizes import CELL_PADDING, Block, Sizes, cache_shape
from llmrun.planning.search.placement import Placement, Setup
from llmrun.planning.search.topology import Cluster, Node

Floats = NDArray[np.float64]

MASK_BYTES_PER_CELL = 2  # an attention mask is f16
SENT_BYTES_PER_NODE = 420  # of a graph on the wire, with the weights that the node names
_MESSAGE_BYTES = 2500  # the headers of a step's small inputs
_TOKEN_BYTES = 24  # a token's position and cell numbers
_ALLOC_SIZE_QUERIES = 8  # round trips in which llama.cpp asks a worker for the tensor sizes of a new batch shape
_ENGINE_S = 3e-4  # to sample a token and start the next step
_OFFLOAD_FROM_TOKENS = 32  # from this ubatch size on, ggml sends the host's weights to a local GPU to compute there
# A pipeline keeps four copies of each input. These are what it adds, in masks and in activations, as dry loads show.
_PIPELINE_MASKS = 3
_PIPELINE_ACTIVATIONS_ON_HOST = 6
_PIPELINE_ACTIVATIONS_ON_FIRST_GPU = 12
_PIPELINE_ACTIVATIONS_ON_LATER_GPU = 4


@dataclass(frozen=True)
class Workload:
    """One request, with none of its prompt cached."""

    prompt_tokens: int
    reply_tokens: int

    @staticmethod
    def typical(context: int) -> "Workload":
        """Returns the typical turn, whose time the planner minimises. It is shorter in a short context."""
        return Workload(max(1, min(2000, context // 2)), max(1, min(500, context // 8)))


class Times(NamedTuple):
    first_token_s: float
    per_token_s: float
    total_s: float


class Holding(NamedTuple):
    """The blocks that a placement gives one node, in the form of the arguments of `Costs.bytes_on` and `Costs.fits`."""

    node: Node
    start: int
    end: int
    last: bool  # whether it is the last stage


class Costs:
    """The cost model for one setup and one workload, which is the typical turn unless another is given.

    Where a method takes `start` and `end`, they bound a run of blocks. They may be arrays, which broadcast, so that
    the search can price every run at once.
    """

    def __init__(self, sizes: Sizes, cluster: Cluster, setup: Setup, workload: Workload | None = None) -> None:
        self.sizes = sizes
        self.cluster = cluster
        self.setup = setup
        self.workload = workload or Workload.typical(setup.context)
        self._ubatch_tokens = min(setup.ubatch_size, self.workload.prompt_tokens)
        self.ubatches = self.workload.prompt_tokens / self._ubatch_tokens
        self._blocks = _columns(sizes.blocks)
        self._experts_in_ram = np.arange(len(sizes.blocks)) < setup.cpu_experts
        self._cache = cache_shape(sizes.window, setup.context, setup.ubatch_size, setup.sequences.total)
        self._compute_sums: dict[tuple[str, int, float], Floats] = {}

    def decode_s(self, node: Node, start: Any, end: Any) -> Any:
        """Returns the time that a stage takes for a token in the middle of the reply, with its transfers."""
        depth = self.workload.prompt_tokens + self.workload.reply_tokens / 2
        return self._compute_s(node, 1, depth, start, end) + self._send_s(node, 1, depth) + self._fetch_s(node, 1)

    def ubatch_s(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        """Returns the time that a stage takes for a ubatch in the middle of the prompt, with its transfers."""
        tokens = self._ubatch_tokens
        depth = self.workload.prompt_tokens / 2
        seconds = self._compute_s(node, tokens, depth, start, end) + self._send_s(node, tokens, depth + tokens / 2)
        if node.remote:
            graph_bytes = self._graph_nodes(start, end) * SENT_BYTES_PER_NODE * min(1, tokens / CELL_PADDING)
            seconds = seconds + graph_bytes / node.link.up_bytes_per_s
        if last:  # nothing is fetched from it until the prompt ends
            return seconds
        return seconds + self._fetch_s(node, tokens)

    def once_s(self, node: Node) -> float:
        """Returns the time that using this node adds once to a turn."""
        queries_s = _ALLOC_SIZE_QUERIES * node.link.round_trip_s if node.remote else 0
        return queries_s + node.penalty_s

    def overlaps(self, node: Node, start: Any) -> Any:
        """Returns whether the node, as the last stage, works on while the others start the next ubatch.

        It can't if it is the host, if the host computes some of its experts, or if it is one of several local GPUs
        that aren't pipelined.
        """
        is_host = node.name == self.cluster.host.name
        lacks_pipeline = not node.remote and len(self.cluster.local_gpus) > 1 and not self.setup.pipelined
        return (np.asarray(start) >= self.setup.cpu_experts) & (not is_host and not lacks_pipeline)

    def allows(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        """Returns whether the setup lets the node have these blocks, memory aside.

        A pipeline has every block on a local GPU, and the output layer with the last block, since moving it takes an
        override.
        """
        is_local_gpu = not node.remote and node.name != self.cluster.host.name
        suits_pipeline = is_local_gpu and last == (node.name == self.setup.output)
        return (np.asarray(end) == start) | (suits_pipeline or not self.setup.pipelined)

    def output_s(self, last: Node) -> tuple[float, float]:
        """Returns what the output layer adds to the prompt, and what it adds to each token."""
        node = self.cluster.node(self.setup.output) if self.setup.output else last
        output = self.sizes.output
        seconds = output.nodes * node.speed.per_node + output.read_bytes * node.speed.per_byte
        seconds += self.sizes.logits_bytes / node.link.down_bytes_per_s + _ENGINE_S
        return seconds + last.link.round_trip_s, seconds

    def times(self, placement: Placement) -> Times:
        """Returns the predicted times of the workload."""
        stages = [(self.cluster.node(name), *span) for name, span in placement.spans().items()]
        *earlier, (last, last_start, last_end) = stages

        serial_s = 0.0  # of the stages that nothing overlaps with
        earlier_s = 0.0
        for node, start, end in earlier:
            if node.name == self.cluster.host.name and not self.cluster.host_overlaps:
                serial_s += self.ubatch_s(node, start, end)
            else:
                earlier_s += self.ubatch_s(node, start, end)
        last_s = self.ubatch_s(last, last_start, last_end, last=True)
        overlapped_s = (self.ubatches - 1) * min(earlier_s, last_s) if self.overlaps(last, last_start) else 0

        prompt_output_s, token_output_s = self.output_s(last)
        first_token_s = float(self.ubatches * (serial_s + earlier_s + last_s) - overlapped_s + prompt_output_s)
        first_token_s += sum(self.once_s(node) for node, _, _ in stages)
        per_token_s = float(sum(self.decode_s(*stage) for stage in stages) + token_output_s)
        return Times(first_token_s, per_token_s, first_token_s + self.workload.reply_tokens * per_token_s)

    def bytes_on(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        """Returns the bytes of weights, KV cache and compute buffers that the node would hold."""
        sizes = self.sizes
        blocks = self._blocks
        has_blocks = np.asarray(end) > start
        has_output = self.setup.output == node.name or (last and self.setup.output is None)
        cells = self._cache.cells

        expert_bytes = np.where(self._experts_in_ram, 0, blocks.expert_bytes)
        block_bytes = blocks.weights_bytes + expert_bytes + blocks.kv_bytes(self._cache)
        total = _between(_prefix_sums(block_bytes), start, end) + node.extra_bytes
        total = total + self._pipeline_bytes(node, start)
        if has_output:
            total = total + sizes.output.weights_bytes

        logits_bytes = sizes.logits_bytes * max(sizes.outputs, self.setup.sequences.total)
        buffer_shape = (cells, min(self.setup.ubatch_size, cells), logits_bytes if has_output else 0)
        compute_bytes = sizes.device_compute.bytes_for(*buffer_shape)
        if node.name != self.cluster.host.name:
            total = total + compute_bytes + self._moe_cache_bytes(start, end)
            return np.where(has_blocks | has_output, total, 0)

        # The host always has the embeddings, a buffer for the inputs and a copy of the logits.
        computes = has_blocks | self._experts_in_ram.any()
        total = total + np.maximum(np.where(computes, compute_bytes, 0), sizes.host_compute.bytes_for(*buffer_shape))
        total = total + logits_bytes + sizes.input_bytes + blocks.expert_bytes[self._experts_in_ram].sum()
        return total - sizes.tied_bytes if has_output else total

    def graph_cache_bytes(self, node: Node, start: Any, end: Any) -> Any:
        """Returns the RAM in which a CPU worker would cache its graphs."""
        return self._graph_nodes(start, end) * node.bytes_per_graph_node

    def fits(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        """Returns whether the node can hold these blocks, without regard to others that share its memory."""
        needed = self.bytes_on(node, start, end, last)
        return (needed <= node.cap_bytes) & (needed + self.graph_cache_bytes(node, start, end) <= node.room_bytes)

    def holdings(self, placement: Placement) -> list[Holding]:
        """Returns a holding for every node of the cluster, since one without blocks may still need memory."""
        spans = placement.spans()
        last_name = placement.stages[-1][0]
        return [Holding(node, *spans.get(node.name, (0, 0)), node.name == last_name) for node in self.cluster.nodes]

    def _pipeline_bytes(self, node: Node, start: Any) -> Any:
        """Returns what the copies of the inputs add to the node's compute buffer."""
        if not self.setup.pipelined:
            return 0
        activations: Any = _PIPELINE_ACTIVATIONS_ON_HOST
        if node.name != self.cluster.host.name:
            is_first = np.asarray(start) == 0
            activations = np.where(is_first, _PIPELINE_ACTIVATIONS_ON_FIRST_GPU, _PIPELINE_ACTIVATIONS_ON_LATER_GPU)
        masked_cells = self._cache.cells + self._cache.window_cells if self._blocks.attention_macs.any() else 0
        token_bytes = activations * self.sizes.activation_bytes + _PIPELINE_MASKS * MASK_BYTES_PER_CELL * masked_cells
        return min(self.setup.ubatch_size, self._cache.cells) * token_bytes

    def _moe_cache_bytes(self, start: Any, end: Any) -> Any:
        """Returns the most that the MoE cache takes of a GPU.

        llama.cpp divides it by their layers among the GPUs that have experts in RAM. Those hold at least every block up
        to this one's end, and every block with such experts. The output layer counts as one more.
        """
        if not self.sizes.moe_cache_bytes:
            return 0
        in_ram_bytes = _between(_prefix_sums(self._blocks.expert_bytes * self._experts_in_ram), start, end)
        share = (np.asarray(end) - start + 1) / (np.maximum(end, self.setup.cpu_experts) + 1)
        return np.minimum(share * self.sizes.moe_cache_bytes, in_ram_bytes)

    def _graph_nodes(self, start: Any, end: Any) -> Any:
        return _between(_prefix_sums(self._blocks.nodes + self._blocks.views), start, end)

    def _send_s(self, node: Node, tokens: int, depth: float) -> float:
        has_attention = self._blocks.attention_macs.any()
        mask_bytes = MASK_BYTES_PER_CELL * (depth + CELL_PADDING / 2) if has_attention else 0
        token_bytes = self.sizes.activation_bytes + mask_bytes + _TOKEN_BYTES
        return (_MESSAGE_BYTES + tokens * token_bytes) / node.link.up_bytes_per_s

    def _fetch_s(self, node: Node, tokens: int) -> float:
        return node.link.round_trip_s + tokens * self.sizes.activation_bytes / node.link.down_bytes_per_s

    def _compute_s(self, node: Node, tokens: int, depth: float, start: Any, end: Any) -> Any:
        key = (node.name, tokens, depth)
        if key not in self._compute_sums:
            self._compute_sums[key] = _prefix_sums(self._block_s(node, tokens, depth))
        return _between(self._compute_sums[key], start, end)

    def _block_s(self, node: Node, tokens: int, depth: float) -> Floats:
        """Returns each block's time on the node, for a step of `tokens` that attend to `depth` earlier ones."""
        blocks = self._blocks
        speed = node.speed
        if tokens == 1:
            cell_s = blocks.attention_macs * speed.per_attention_mac
            cell_s += blocks.attended_bytes_per_token * speed.per_kv_byte
        else:
            cell_s = tokens * blocks.attention_macs * speed.per_prompt_attention_mac
        seconds = blocks.nodes * speed.per_node + np.minimum(depth, blocks.window) * cell_s
        seconds += self._weights_s(node, tokens, blocks.read_bytes, blocks.macs)

        # Each token picks its own experts, so a ubatch reads nearly all of them.
        picked_share = np.minimum(1, blocks.expert_read_bytes / np.maximum(blocks.expert_bytes, 1))
        expert_read_bytes = blocks.expert_bytes * (1 - (1 - picked_share) ** tokens)
        on_node_s = self._weights_s(node, tokens, expert_read_bytes, blocks.expert_macs)

        # For experts in RAM, the activations go to the host, and each expert's result comes back.
        returned_bytes = tokens * self.sizes.activation_bytes * self.sizes.experts_used
        transfers_s = self._fetch_s(node, tokens) + returned_bytes / node.link.up_bytes_per_s
        in_ram_s = self._weights_s(self.cluster.host, tokens, expert_read_bytes, blocks.expert_macs)
        in_ram_s = in_ram_s + np.where(blocks.expert_bytes > 0, transfers_s, 0)
        return np.asarray(seconds + np.where(self._experts_in_ram, in_ram_s, on_node_s))

    def _weights_s(self, node: Node, tokens: int, read_bytes: Floats, macs: Floats) -> Floats:
        """Returns the time to multiply `tokens` by weights that the node holds."""
        upload_s: Floats | float = 0
        # The GPU with the output layer is sure to be in use, so it stands for whichever one ggml offloads to.
        target = self.cluster.node(self.setup.output or self.cluster.host.name)
        if node.name == self.cluster.host.name and target.takes_op_offload and tokens >= _OFFLOAD_FROM_TOKENS:
            node = target
            upload_s = read_bytes / node.link.up_bytes_per_s
        return upload_s + read_bytes * node.speed.per_byte + (tokens - 1) * macs * node.speed.per_mac


@functools.lru_cache(8)
def _columns(blocks: tuple[Block, ...]) -> Any:
    """Returns a Block whose fields are arrays, with an entry for each of these blocks."""
    columns: list[Any] = [np.array([getattr(block, field.name) for block in blocks], float) for field in fields(Block)]
    return Block(*columns)


def _prefix_sums(values: Floats) -> Floats:
    return np.concatenate(([0], np.cumsum(values)))


def _between(prefix_sums: Floats, start: Any, end: Any) -> Any:
    return prefix_sums[end] - prefix_sums[start]
