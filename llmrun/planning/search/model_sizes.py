"""Describes a model as the search sees it: the memory and the work of each block."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

CELL_PADDING = 256  # the KV cache and its masks grow in such steps, and at each one the graph is sent again
MASK_BYTES_PER_CELL = 2  # an attention mask is f16


class CacheShape(NamedTuple):
    """The counts that decide the size of a model's KV cache and states."""

    cells: int
    window_cells: int  # of the pool that the sliding-window blocks have
    sequences: int


def cache_shape(window: int, context: int, ubatch_size: int, sequences: int) -> CacheShape:
    """Returns the pools that llama.cpp makes. That of a sliding window holds one for each sequence, and a ubatch."""
    cells = _padded(context)
    window_cells = _padded(min(cells, window * sequences + ubatch_size)) if window else 0
    return CacheShape(cells, window_cells, sequences)


def _padded(cells: int) -> int:
    return math.ceil(cells / CELL_PADDING) * CELL_PADDING


@dataclass(frozen=True)
class Block:
    """One layer's memory, and its work for one token. A mac is one multiplication and addition."""

    weights_bytes: float = 0  # without its experts
    expert_bytes: float = 0
    state_bytes: float = 0  # for each sequence, whatever the context, such as a recurrent state
    kv_bytes_per_token: float = 0  # of the context, in the pool that the sequences share
    window_bytes_per_cell: float = 0  # of the sliding window's pool
    unshared_bytes_per_token: float = 0  # of the context, for each sequence, where they share no cells
    nodes: float = 0  # operations in the graph that compute
    views: float = 0  # operations that only reshape a tensor
    read_bytes: float = 0
    macs: float = 0
    expert_read_bytes: float = 0
    expert_macs: float = 0
    attention_macs: float = 0  # per token attended to
    window: float = math.inf  # the most tokens attended to

    def kv_bytes(self, shape: CacheShape) -> float:
        """Returns the size of its KV cache and states."""
        sequence_bytes = self.state_bytes + self.unshared_bytes_per_token * shape.cells
        pool_bytes = self.kv_bytes_per_token * shape.cells + self.window_bytes_per_cell * shape.window_cells
        return pool_bytes + sequence_bytes * shape.sequences

    @property
    def attended_bytes_per_token(self) -> float:
        return self.kv_bytes_per_token + self.window_bytes_per_cell + self.unshared_bytes_per_token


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
    outputs: int  # rows of logits, unless there are more sequences
    device_compute: ComputeBuffer
    host_compute: ComputeBuffer  # of a host without blocks
    trained_context: int
    experts_used: int = 0  # by each token, in each block
    architecture: str = "llama"
    window: int = 0  # the sliding window in tokens, or 0
    recurrent: bool = False
    shares_cells: bool = True
    moe_cache_bytes: float = 0  # that the user has asked for

    @property
    def weights_bytes(self) -> float:
        blocks_bytes = sum(block.weights_bytes + block.expert_bytes for block in self.blocks)
        return self.input_bytes + blocks_bytes + self.output.weights_bytes - self.tied_bytes

    def kv_bytes(self, context: int, ubatch_size: int, sequences: int) -> float:
        """Returns the size of the whole model's KV cache and states."""
        shape = cache_shape(self.window, context, ubatch_size, sequences)
        return sum(block.kv_bytes(shape) for block in self.blocks)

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
                window_bytes_per_cell=block.window_bytes_per_cell * kv,
                unshared_bytes_per_token=block.unshared_bytes_per_token * kv,
            )

        return replace(
            self,
            blocks=tuple(map(scale, self.blocks)),
            output=scale(self.output),
            input_bytes=self.input_bytes * weights,
            tied_bytes=self.tied_bytes * weights,
        )
