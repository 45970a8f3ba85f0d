"""Describes a model as the search sees it: the memory and the work of each block."""

import math
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Block:
    """One layer's memory, and its work for one token. A mac is one multiplication and addition."""

    weights_bytes: float = 0  # without its experts
    expert_bytes: float = 0
    state_bytes: float = 0  # the part of its cache that doesn't grow with the context, such as a recurrent state
    kv_bytes_per_token: float = 0
    nodes: float = 0  # operations in the graph that compute
    views: float = 0  # operations that only reshape a tensor
    read_bytes: float = 0
    macs: float = 0
    expert_read_bytes: float = 0
    expert_macs: float = 0
    attention_macs: float = 0  # per token attended to
    window: float = math.inf  # the most tokens attended to


@dataclass(frozen=True)
class ComputeBuffer:
    """The size of a compute buffer, for each token of a ubatch."""

    base_bytes: float
    bytes_per_cell: float  # for each cell of the KV cache

    def bytes_for(self, context: int, ubatch_size: int, logits_bytes: float = 0) -> float:
        # The logits take the place of the blocks' scratch memory, while the masks stay to the end.
        return max(logits_bytes, ubatch_size * self.base_bytes) + ubatch_size * context * self.bytes_per_cell


@dataclass(frozen=True)
class Sizes:
    """Holds all that the search needs to know of a model."""

    blocks: tuple[Block, ...]
    output: Block
    input_bytes: float  # the embeddings, which stay on the host
    tied_bytes: float  # the part of the output layer's weights that is the embeddings again
    activation_bytes: int  # what a token carries from block to block
    logits_bytes: int  # of one token
    outputs: int  # rows of logits
    device_compute: ComputeBuffer
    host_compute: ComputeBuffer  # of a host without blocks
    trained_context: int
    experts_used: int = 0  # by each token, in each block

    @property
    def weights_bytes(self) -> float:
        blocks_bytes = sum(block.weights_bytes + block.expert_bytes for block in self.blocks)
        return self.input_bytes + blocks_bytes + self.output.weights_bytes - self.tied_bytes

    def scaled(self, weights: float = 1, kv: float = 1) -> Self:
        """Returns an estimate for another quant, or another type of KV cache, given its size relative to this one."""

        def scale(block: Block) -> Block:
            return replace(
                block,
                weights_bytes=block.weights_bytes * weights,
                expert_bytes=block.expert_bytes * weights,
                read_bytes=block.read_bytes * weights,
                expert_read_bytes=block.expert_read_bytes * weights,
                kv_bytes_per_token=block.kv_bytes_per_token * kv,
            )

        return replace(
            self,
            blocks=tuple(map(scale, self.blocks)),
            output=scale(self.output),
            input_bytes=self.input_bytes * weights,
            tied_bytes=self.tied_bytes * weights,
        )
