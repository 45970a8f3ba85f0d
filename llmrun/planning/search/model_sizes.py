"""A model, as far as placing it goes."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Block:
    """Work is for one token. A mac is one multiplication and addition."""

    weights_bytes: float = 0  # without its experts
    expert_bytes: float = 0
    state_bytes: float = 0  # whatever the context
    kv_bytes_per_token: float = 0
    nodes: float = 0  # operations in the graph that compute
    views: float = 0  # and those that don't
    read_bytes: float = 0
    macs: float = 0
    expert_read_bytes: float = 0
    expert_macs: float = 0
    attention_macs: float = 0  # per token attended to
    window: float = float("inf")  # the most tokens attended to


@dataclass(frozen=True)
class Compute:
    """A compute buffer, for each token of a ubatch."""

    base_bytes: float
    bytes_per_cell: float  # of the context

    def bytes_for(self, context: int, ubatch_size: int, logits_bytes: float = 0) -> float:
        # The logits take the place of the blocks' scratch memory, while the masks stay to the end.
        return max(logits_bytes, ubatch_size * self.base_bytes) + ubatch_size * context * self.bytes_per_cell


@dataclass(frozen=True)
class Sizes:
    blocks: tuple[Block, ...]
    output: Block
    input_bytes: float  # the embeddings, which stay on the host
    tied_bytes: float  # of the output layer's weights, those that are the embeddings again
    activation_bytes: int  # what a token carries from block to block
    logits_bytes: int  # of one token
    outputs: int  # rows of logits
    device_compute: Compute
    host_compute: Compute  # of a host without blocks
    trained_context: int
    experts_used: int = 0

    @property
    def weights_bytes(self) -> float:
        blocks = sum(block.weights_bytes + block.expert_bytes for block in self.blocks)
        return self.input_bytes + blocks + self.output.weights_bytes - self.tied_bytes

    def scaled(self, weights: float = 1, kv: float = 1) -> Self:
        """An estimate for another quant, or another type of KV."""

        def scale(block: Block) -> Block:
            names = ("weights_bytes", "expert_bytes", "read_bytes", "expert_read_bytes")
            changed = {name: getattr(block, name) * weights for name in names}
            return replace(block, kv_bytes_per_token=block.kv_bytes_per_token * kv, **changed)

        return replace(
            self,
            blocks=tuple(map(scale, self.blocks)),
            output=scale(self.output),
            input_bytes=self.input_bytes * weights,
            tied_bytes=self.tied_bytes * weights,
        )
