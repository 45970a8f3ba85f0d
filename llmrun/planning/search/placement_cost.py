"""What a placement costs in time and memory.

A token passes the devices one after another, so decoding takes the sum of their times. On a prompt, llama.cpp hands
the last device a ubatch and goes on to the next without waiting, so that device alone overlaps with the others.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmrun.planning.search.model_sizes import Block, Sizes
from llmrun.planning.search.topology import Cluster, Node

Floats = NDArray[np.float64]

_MESSAGE_BYTES = 2500  # the headers of a step's small inputs
_TOKEN_BYTES = 24  # a token's position and cell numbers
_CELL_PADDING = 256  # masks grow in such steps, and at each the graph is sent anew
SENT_BYTES_PER_NODE = 420  # with the weights that it names
_QUESTIONS = 8
_ENGINE_S = 3e-4  # to draw a token and start the next step
_OFFLOAD_FROM_TOKENS = 32  # from which ggml sends the host's weights to a local GPU, to compute there


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    reply_tokens: int

    @staticmethod
    def typical(context: int) -> "Workload":
        return Workload(max(1, min(2000, context // 2)), max(1, min(500, context // 8)))


@dataclass(frozen=True)
class Setup:
    """All of a placement but who holds which blocks."""

    context: int
    ubatch_size: int
    output: str | None  # this machine's CPU or a GPU of its own; None is the last device, which is then a worker's
    cpu_experts: int = 0


@dataclass(frozen=True)
class Placement:
    stages: tuple[tuple[str, int], ...]  # devices and their numbers of blocks, in order
    setup: Setup

    @property
    def output(self) -> str:
        return self.setup.output or self.stages[-1][0]

    def spans(self) -> dict[str, tuple[int, int]]:
        ends = np.cumsum([count for _, count in self.stages]).tolist()
        return {name: (end - count, end) for (name, count), end in zip(self.stages, ends, strict=True)}


class Times(NamedTuple):
    first_token_s: float
    per_token_s: float
    total_s: float


class Costs:
    """Where a method takes a `start` and an `end`, they bound a run of blocks, and may be arrays."""

    def __init__(self, sizes: Sizes, cluster: Cluster, setup: Setup, workload: Workload) -> None:
        self.sizes, self.cluster, self.setup, self.workload = sizes, cluster, setup, workload
        self._ubatch = min(setup.ubatch_size, workload.prompt_tokens)
        self.ubatches = workload.prompt_tokens / self._ubatch
        self._blocks = _columns(sizes.blocks)
        self._in_ram = np.arange(len(sizes.blocks)) < setup.cpu_experts
        self._sums: dict[tuple[str, int, float], Floats] = {}

    def decode_s(self, node: Node, start: Any, end: Any) -> Any:
        depth = self.workload.prompt_tokens + self.workload.reply_tokens / 2
        return self._compute_s(node, 1, depth, start, end) + self._send_s(node, 1, depth) + self._fetch_s(node, 1)

    def ubatch_s(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        """For the mean ubatch of the prompt. Nothing is fetched from the last device but for the final one."""
        tokens, depth = self._ubatch, self.workload.prompt_tokens / 2
        seconds = self._compute_s(node, tokens, depth, start, end) + self._send_s(node, tokens, depth + tokens / 2)
        if node.remote:
            graph_bytes = self._graph_nodes(start, end) * SENT_BYTES_PER_NODE * min(1, tokens / _CELL_PADDING)
            seconds = seconds + graph_bytes / node.link.up_bytes_per_s
        return seconds if last else seconds + self._fetch_s(node, tokens)

    def once_s(self, node: Node) -> float:
        """For a prompt, llama.cpp asks each worker how large the tensors of a step of a new size are."""
        return _QUESTIONS * node.link.round_trip_s * node.remote + node.toll_s

    def overlaps(self, node: Node, start: Any) -> Any:
        """Whether, as the last device, it works on while the others start the next ubatch."""
        return (np.asarray(start) >= self.setup.cpu_experts) & (node.name != self.cluster.host.name)

    def ending_s(self, last: Node) -> tuple[float, float]:
        """What the output layer adds to the prompt, and to each token."""
        node = self.cluster.node(self.setup.output) if self.setup.output else last
        output = self.sizes.output
        seconds = output.nodes * node.speed.per_node + output.read_bytes * node.speed.per_byte
        seconds += self.sizes.logits_bytes / node.link.down_bytes_per_s + _ENGINE_S
        return seconds + last.link.round_trip_s, seconds

    def times(self, placement: Placement) -> Times:
        spans = [(self.cluster.node(name), *span) for name, span in placement.spans().items()]
        *before, (last, start, end) = spans
        serial = [each for each in before if each[0].name == self.cluster.host.name and not self.cluster.host_overlaps]
        serial_s = sum(self.ubatch_s(*each) for each in serial)
        before_s = sum(self.ubatch_s(*each) for each in before) - serial_s
        last_s = self.ubatch_s(last, start, end, last=True)
        hidden_s = (self.ubatches - 1) * min(before_s, last_s) * self.overlaps(last, start)
        prompt_ending_s, token_ending_s = self.ending_s(last)
        first_token_s = float(self.ubatches * (serial_s + before_s + last_s) - hidden_s + prompt_ending_s)
        first_token_s += sum(self.once_s(node) for node, _, _ in spans)
        per_token_s = float(sum(self.decode_s(*each) for each in spans) + token_ending_s)
        return Times(first_token_s, per_token_s, first_token_s + self.workload.reply_tokens * per_token_s)

    def bytes_on(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        """Weights, KV and compute buffers."""
        sizes, setup, blocks = self.sizes, self.setup, self._blocks
        is_host, has_blocks = node.name == self.cluster.host.name, np.asarray(end) > start
        has_output = setup.output == node.name or (last and setup.output is None)
        own = blocks.weights_bytes + blocks.expert_bytes * ~self._in_ram + blocks.state_bytes
        cells = -(-setup.context // _CELL_PADDING) * _CELL_PADDING
        total = _between(_running(own + blocks.kv_bytes_per_token * cells), start, end)
        logits_bytes = sizes.logits_bytes * sizes.outputs
        shape = (cells, min(setup.ubatch_size, cells), logits_bytes * has_output)
        compute = sizes.device_compute.bytes_for(*shape)
        total = total + sizes.output.weights_bytes * has_output + node.extra_bytes
        if not is_host:
            return np.where(has_blocks | has_output, total + compute, 0)
        computes = has_blocks | self._in_ram.any()
        total = total + np.maximum(compute * computes, sizes.host_compute.bytes_for(*shape)) + logits_bytes

        return total + sizes.input_bytes - sizes.tied_bytes * has_output + blocks.expert_bytes[self._in_ram].sum()

    def graph_cache_bytes(self, node: Node, start: Any, end: Any) -> Any:
        return self._graph_nodes(start, end) * node.bytes_per_graph_node

    def fits(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        needed = self.bytes_on(node, start, end, last)
        return (needed <= node.cap_bytes) & (needed + self.graph_cache_bytes(node, start, end) <= node.room_bytes)

    def holdings(self, placement: Placement) -> list[tuple[Node, int, int, bool]]:
        """The arguments of `bytes_on` and `fits`, for every node."""
        spans, last = placement.spans(), placement.stages[-1][0]
        return [(node, *spans.get(node.name, (0, 0)), node.name == last) for node in self.cluster.nodes]

    def _graph_nodes(self, start: Any, end: Any) -> Any:
        return _between(_running(self._blocks.nodes + self._blocks.views), start, end)

    def _send_s(self, node: Node, tokens: int, depth: float) -> float:
        mask_bytes = 2 * (depth + _CELL_PADDING / 2) * bool(self._blocks.attention_macs.any())
        token_bytes = self.sizes.activation_bytes + mask_bytes + _TOKEN_BYTES
        return (_MESSAGE_BYTES + tokens * token_bytes) / node.link.up_bytes_per_s

    def _fetch_s(self, node: Node, tokens: int) -> float:
        return node.link.round_trip_s + tokens * self.sizes.activation_bytes / node.link.down_bytes_per_s

    def _compute_s(self, node: Node, tokens: int, depth: float, start: Any, end: Any) -> Any:
        if (key := (node.name, tokens, depth)) not in self._sums:
            self._sums[key] = _running(self._block_s(node, tokens, depth))
        return _between(self._sums[key], start, end)

    def _block_s(self, node: Node, tokens: int, depth: float) -> Floats:
        blocks, speed, host = self._blocks, node.speed, self.cluster.host
        if tokens == 1:
            cell_s = blocks.attention_macs * speed.per_attention_mac + blocks.kv_bytes_per_token * speed.per_kv_byte
        else:
            cell_s = tokens * blocks.attention_macs * speed.per_prompt_attention_mac
        seconds = blocks.nodes * speed.per_node + np.minimum(depth, blocks.window) * cell_s
        seconds += self._weights_s(node, tokens, blocks.read_bytes, blocks.macs)

        # Each token picks its own experts, so a ubatch reads nearly all of them.
        picked = np.minimum(1, blocks.expert_read_bytes / np.maximum(blocks.expert_bytes, 1))
        experts = (tokens, blocks.expert_bytes * (1 - (1 - picked) ** tokens), blocks.expert_macs)
        returned_bytes = tokens * self.sizes.activation_bytes * self.sizes.experts_used
        detour_s = self._fetch_s(node, tokens) + returned_bytes / node.link.up_bytes_per_s
        in_ram_s = self._weights_s(host, *experts) + detour_s * (blocks.expert_bytes > 0)
        return np.asarray(seconds + np.where(self._in_ram, in_ram_s, self._weights_s(node, *experts)))

    def _weights_s(self, node: Node, tokens: int, read_bytes: Floats, macs: Floats) -> Floats:
        upload_s: Floats | float = 0
        # The GPU with the output layer is sure to be in use, so it stands for whichever ggml picks.
        helper = self.cluster.node(self.setup.output or self.cluster.host.name)
        if node.name == self.cluster.host.name and helper.helps_host and tokens >= _OFFLOAD_FROM_TOKENS:
            node = helper
            upload_s = read_bytes / node.link.up_bytes_per_s
        return upload_s + read_bytes * node.speed.per_byte + (tokens - 1) * macs * node.speed.per_mac


@functools.lru_cache(8)
def _columns(blocks: tuple[Block, ...]) -> Any:
    """A Block whose fields are arrays."""
    columns: list[Any] = [np.array([getattr(block, field.name) for block in blocks], float) for field in fields(Block)]
    return Block(*columns)


def _running(values: Floats) -> Floats:
    return np.concatenate(([0], np.cumsum(values)))


def _between(sums: Floats, start: Any, end: Any) -> Any:
    return sums[end] - sums[start]
