"""This module defines the message that starts a `converter` process."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ConversionJob:
    """Says which model to convert, and where to. The parent deletes these files if the conversion fails."""

    folder: Path  # of the safetensors
    name: str  # of the model, for messages and the GGUF's metadata
    quant: str
    unquantised: Path  # for a GGUF of the weights as they are, which the quantiser reads
    target: Path
    projector: Path  # is written only for a model that sees
