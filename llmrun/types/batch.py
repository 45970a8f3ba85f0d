"""Defines what crosses between the decode loop and llama.cpp: a batch of spans goes in, and an output comes back."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Rows: TypeAlias = NDArray[np.float32]  # two dimensions, with a row for each token or text
Logits: TypeAlias = NDArray[np.float32]  # one row, with a number for each token of the vocabulary
Positions: TypeAlias = NDArray[np.int32]

NO_ROWS: Rows = np.empty((0, 0), np.float32)


class Span(NamedTuple):
    """Consecutive cells of one sequence, to be computed in a step. Each input takes one cell of the KV pool."""

    sequence: int
    start: int  # the number of cells that the sequence holds before this span
    inputs: Sequence[int] | Rows  # token ids, or a numpy array with a row of embeddings for each cell
    outputs: int  # how many of the last inputs get a row of logits
    # None means that each cell's position is its index, from `start` on. Otherwise the shape is (cells,), or for
    # embeddings on an M-RoPE model it may be (4, cells), with the rows t, y, x and z.
    positions: Positions | None = None
    wants_hidden: bool = False  # whether the output has the hidden state of every input, as an MTP head reads it


Batch: TypeAlias = Sequence[Span]
"""The spans of one step. No two belong to the same sequence."""


class StepOutput(NamedTuple):
    """Holds what a step computed. The receiver may change the arrays, and may keep those it has not borrowed."""

    logits: Rows  # `span.outputs` rows for each span, in the batch's order
    hidden: Mapping[int, Rows] = MappingProxyType({})  # by sequence, for the spans that wanted them
    pooled: Rows = NO_ROWS  # from an embedding or reranking model, one row for each span in place of logits


class StepHandle(Protocol):
    """A step that has been submitted, and that the devices may still be computing."""

    def result(self) -> StepOutput:
        """Waits for the step's rows, and returns an output that the caller owns, whatever has been submitted since.

        A step that asked for no rows may return before the devices have finished it.
        """

    def borrow(self) -> StepOutput:
        """Takes the place of `result` for a caller that is done with the logits before it submits another step.

        Those logits may be llama.cpp's own buffer, which saves a copy that takes longer than a greedy draw. All other
        rows are owned, and so are the logits if a later step has been submitted already. It may be called once.
        """
