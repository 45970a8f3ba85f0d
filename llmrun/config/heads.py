"""Describes a draft head: a few layers that guess a model's next tokens from its hidden states."""

import enum
from dataclasses import dataclass
from pathlib import Path


class HeadKind(enum.Enum):
    """The ways in which a head drafts. The values are what people call them."""

    MTP = "MTP"  # one token at a time, from the last hidden state, with a KV cache of its own
    ASSISTANT = "Gemma 4 MTP"  # likewise, but it reads the model's KV cache
    EAGLE3 = "EAGLE-3"  # one token at a time, from the inputs of three blocks
    DFLASH = "DFlash"  # a whole draft in one pass, from the inputs of several blocks

    @property
    def keeps_cells(self) -> bool:
        """Tells whether such a head has a KV cache of its own."""
        return self is not HeadKind.ASSISTANT


@dataclass(frozen=True)
class Head:
    """Holds what a load needs to know of a head before it opens its file."""

    kind: HeadKind
    architecture: str
    path: Path | None  # None if it is inside the model's own file
    most_tokens: int  # in one draft
    embedding_bytes: int = 0  # of its own table of token embeddings, which stays on the host
    is_causal: bool = True  # whether a token of a draft attends only to those before it

    def __str__(self) -> str:
        return f"{self.kind.value} head"
