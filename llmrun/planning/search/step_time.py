"""Predicts the time that one step takes on one device, with its transfers."""

from typing import Any, NamedTuple

import numpy as np

from llmrun.planning.search.block_sums import BlockCosts, Floats, between, graph_nodes, prefix_sums
from llmrun.planning.search.model_sizes import CELL_PADDING, MASK_BYTES_PER_CELL, Sizes
from llmrun.planning.search.placement import Setup
from llmrun.planning.search.topology import Cluster, Node
from llmrun.types.logits import TOP_ROW

SENT_BYTES_PER_NODE = 420  # of a graph on the wire, with the weights that the node names
_MESSAGE_BYTES = 2500  # the headers of a step's small inputs
_TOKEN_BYTES = 24  # a token's position and cell numbers
_ENGINE_S = 3e-4  # to sample a token and start the next step
_OFFLOAD_FROM_TOKENS = 32  # from this ubatch size on, ggml sends the host's weights to a local GPU to compute there


class _Step(NamedTuple):
    tokens: int
    depth: float  # the earlier tokens that each attends to
    decodes: bool  # whether each token is another sequence's, so that they share no reading of the KV cache


class TimeCosts(BlockCosts):
    """The times for which steps keep a device busy. A worker's round trip is no part of them.

    `start` and `end` bound a run of blocks, and may be arrays.
    """

    def __init__(self, sizes: Sizes, cluster: Cluster, setup: Setup) -> None:
        super().__init__(sizes, cluster, setup)
        self._compute_sums: dict[tuple[str, _Step], Floats] = {}

    def decode_s(self, node: Node, start: Any, end: Any, users: int, depth: float) -> Any:
        """Returns the time for one token of each user."""
        transfers_s = self._send_s(node, users, depth) + self._fetch_s(node, users)
        return self._compute_s(node, _Step(users, depth, decodes=True), start, end) + transfers_s

    def piece_s(self, node: Node, start: Any, end: Any, tokens: int, depth: float, last: bool) -> Any:
        """Returns the time for a piece of a prompt. Nothing is fetched from the last stage until the prompt ends."""
        seconds = self._send_s(node, tokens, depth + tokens / 2) + (0 if last else self._fetch_s(node, tokens))
        seconds = seconds + self._compute_s(node, _Step(tokens, depth, decodes=tokens == 1), start, end)
        if not node.remote:
            return seconds
        graph_bytes = graph_nodes(self._blocks, start, end) * SENT_BYTES_PER_NODE * min(1, tokens / CELL_PADDING)
        return seconds + graph_bytes / node.link.up_bytes_per_s

    def output_s(self, node: Node, rows: int) -> float:
        """Returns the time that the output layer takes on this node, until each row's token is sampled."""
        output = self.sizes.output
        seconds = output.nodes * node.speed.per_node + _products_s(node, rows, output.read_bytes, output.macs)
        row_bytes = self.sizes.logits_bytes
        if node.sends_top_logits:
            row_bytes = min(row_bytes, TOP_ROW.itemsize)
        return float(seconds + rows * row_bytes / node.link.down_bytes_per_s + _ENGINE_S)

    def _send_s(self, node: Node, tokens: int, depth: float) -> float:
        has_attention = self._blocks.attention_macs.any()
        mask_bytes = MASK_BYTES_PER_CELL * (depth + CELL_PADDING / 2) if has_attention else 0
        token_bytes = self.sizes.activation_bytes + mask_bytes + _TOKEN_BYTES
        return (_MESSAGE_BYTES + tokens * token_bytes) / node.link.up_bytes_per_s

    def _fetch_s(self, node: Node, tokens: int) -> float:
        return tokens * self.sizes.activation_bytes / node.link.down_bytes_per_s

    def _compute_s(self, node: Node, step: _Step, start: Any, end: Any) -> Any:
        key = (node.name, step)
        if key not in self._compute_sums:
            self._compute_sums[key] = prefix_sums(self._block_s(node, step))
        return between(self._compute_sums[key], start, end)

    def _block_s(self, node: Node, step: _Step) -> Floats:
        """Returns each block's time on the node."""
        tokens = step.tokens
        blocks = self._blocks
        speed = node.speed
        if step.decodes:
            cell_s = blocks.attention_macs * speed.per_attention_mac
            cell_s += blocks.attended_bytes_per_token * speed.per_kv_byte
        else:
            cell_s = blocks.attention_macs * speed.per_prompt_attention_mac
        seconds = blocks.nodes * speed.per_node + tokens * np.minimum(step.depth, blocks.window) * cell_s
        seconds += self._weights_s(node, tokens, blocks.read_bytes, blocks.macs)

        # Each token picks its own experts, so a ubatch reads nearly all of them.
        picked_share = np.minimum(1, blocks.expert_read_bytes / np.maximum(blocks.expert_bytes, 1))
        expert_read_bytes = blocks.expert_bytes * (1 - (1 - picked_share) ** tokens)
        on_node_s = self._weights_s(node, tokens, expert_read_bytes, blocks.expert_macs)

        # For experts in RAM, the activations go to the host, and each expert's result comes back.
        returned_bytes = tokens * self.sizes.activation_bytes * self.sizes.experts_used
        transfers_s = node.link.round_trip_s + self._fetch_s(node, tokens) + returned_bytes / node.link.up_bytes_per_s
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
        return np.asarray(upload_s + _products_s(node, tokens, read_bytes, macs))


def _products_s(node: Node, tokens: int, read_bytes: Any, macs: Any) -> Any:
    """Returns the time to multiply the tokens by weights that are on the node."""
    read_s = read_bytes * node.speed.per_byte
    if tokens == 1:
        return read_s
    token_s = macs * node.speed.per_mac
    shown_s = np.maximum(0, (tokens - 1) * token_s - node.speed.shared_read_time * read_s)
    return np.maximum(read_s + shown_s, tokens * token_s)  # so that a token never costs less in a smaller step
