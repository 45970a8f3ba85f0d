"""Predicts the memory that a placement takes on each device."""

from typing import Any, NamedTuple

import numpy as np

from llmrun.planning.search.block_sums import BlockCosts, between, graph_nodes, prefix_sums
from llmrun.planning.search.model_sizes import MASK_BYTES_PER_CELL, Sizes, cache_shape
from llmrun.planning.search.placement import Placement, Setup
from llmrun.planning.search.topology import Cluster, Node

# A pipeline keeps four copies of each input. These are what it adds, in masks and in activations, as dry loads show.
_PIPELINE_MASKS = 3
_PIPELINE_ACTIVATIONS_ON_HOST = 6
_PIPELINE_ACTIVATIONS_ON_FIRST_GPU = 12
_PIPELINE_ACTIVATIONS_ON_LATER_GPU = 4


class Holding(NamedTuple):
    """The blocks that a placement gives one node, in the form of the arguments of `bytes_on` and `fits`."""

    node: Node
    start: int
    end: int
    last: bool  # whether it is the last stage


class MemoryCosts(BlockCosts):
    """The memory model for one setup. `start` and `end` bound a run of blocks, and may be arrays."""

    def __init__(self, sizes: Sizes, cluster: Cluster, setup: Setup) -> None:
        super().__init__(sizes, cluster, setup)
        self._cache = cache_shape(sizes.window, setup.context, setup.ubatch_size, setup.sequences.total)

    def allows(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        """Returns whether the setup lets the node have these blocks, memory aside.

        A pipeline has every block on a local GPU, and the output layer with the last block, since moving it takes an
        override.
        """
        is_local_gpu = not node.remote and node.name != self.cluster.host.name
        suits_pipeline = is_local_gpu and last == (node.name == self.setup.output)
        return (np.asarray(end) == start) | (suits_pipeline or not self.setup.pipelined)

    def bytes_on(self, node: Node, start: Any, end: Any, last: bool = False) -> Any:
        """Returns the bytes of weights, KV cache and compute buffers that the node would hold."""
        sizes = self.sizes
        blocks = self._blocks
        has_blocks = np.asarray(end) > start
        has_output = self.setup.output == node.name or (last and self.setup.output is None)
        cells = self._cache.cells

        expert_bytes = np.where(self._experts_in_ram, 0, blocks.expert_bytes)
        block_bytes = blocks.weights_bytes + expert_bytes + blocks.kv_bytes(self._cache)
        total = between(prefix_sums(block_bytes), start, end) + node.extra_bytes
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
        return graph_nodes(self._blocks, start, end) * node.bytes_per_graph_node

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
        in_ram_bytes = between(prefix_sums(self._blocks.expert_bytes * self._experts_in_ram), start, end)
        share = (np.asarray(end) - start + 1) / (np.maximum(end, self.setup.cpu_experts) + 1)
        return np.minimum(share * self.sizes.moe_cache_bytes, in_ram_bytes)
