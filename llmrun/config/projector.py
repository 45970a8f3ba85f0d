"""Describes a projector (mmproj): the file with the encoder that turns an image into rows of embeddings."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Projector:
    """Holds what a load needs to know of a projector before it opens its file."""

    path: Path
    weights_bytes: int
    compute_bytes: int  # an estimate, for the largest image
    most_tokens: int  # that the encoder gives in one pass
    is_causal: bool  # otherwise those tokens attend to each other, and so must fit into one ubatch
    is_resizable: bool  # whether an image can be given fewer tokens

    @property
    def size_bytes(self) -> int:
        return self.weights_bytes + self.compute_bytes
