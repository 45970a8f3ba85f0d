"""Defines what crosses between the decode loop and llama.cpp: a batch of spans goes in, and an output comes back."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llmrun.types.logits import RowCut

Rows: TypeAlias = NDArray[np.float32]  # two dimensions, with a row for each token or text
Positions: TypeAlias = NDArray[np.int32]

NO_ROWS: Rows = np.empty((0, 0), np.float32)
IMAGE_TOKEN = 0  # stands for a cell of embeddings wherever a token is needed for each cell, as by a drafter


class Span(NamedTuple):
    """Consecutive cells of one sequence, to be computed in a step. Each input takes one cell of the KV pool."""

    sequence: int
    start: int  # the number of cells that the sequence holds before this span
    inputs: Sequence[int] | Rows  # token ids, or a numpy array with a row of embeddings for each cell
    outputs: int  # how many of the last inputs get a row of logits
    # None means that each cell's position is its index, from `start` on. Otherwise the shape is (cells,), or for
    # embeddings on an M-RoPE model it may be (4, cells), with the rows t, y, x and z.
    positions: Positions | None = None
    hidden_inputs: Rows | None = None  # for a draft head, the hidden state that goes with each token
    top_logits_suffice: bool = False  # whether its rows may come with only their highest logits, and a `RowCut`
    is_causal: bool = True  # otherwise each of its cells attends to all of them, and they must fit into one ubatch


Batch: TypeAlias = Sequence[Span]
"""The spans of one step. No two belong to the same sequence."""


def hidden_inputs_of(batch: Batch) -> Rows:
    """Returns the hidden states that go with a batch's tokens, in one array."""
    return np.concatenate([span.hidden_inputs for span in batch if span.hidden_inputs is not None], dtype=np.float32)


class StepTiming(NamedTuple):
    """Says what a step over workers cost, without the time for which it waited behind other steps."""

    latency_s: float  # to pass all stages and links
    interval_s: float  # for which it kept its slowest stage busy

    @property
    def stages(self) -> float:
        """Returns how many such steps can be in flight before one has to wait for another."""
        return self.latency_s / self.interval_s

    def cycle_s(self, depth: int) -> float:
        """Returns the time in which each of that many such steps in flight comes round again."""
        return max(self.latency_s, depth * self.interval_s)


class OutputShape(NamedTuple):
    """Says what the outputs of one context look like."""

    vocabulary_size: int
    hidden_width: int = 0  # of each piece of a hidden row, or 0 if there are none
    is_head: bool = False  # a head's tensors have the same names as its model's


class StepOutput(NamedTuple):
    """Holds what a step computed. The receiver may change the arrays, and may keep those it has not borrowed."""

    logits: Rows  # `span.outputs` rows for each span, in the batch's order
    hidden: Mapping[int, Rows] = MappingProxyType({})  # by sequence, from a model with a draft head, or the head
    pooled: Rows = NO_ROWS  # from an embedding or reranking model, one row for each span in place of logits
    cuts: Sequence[RowCut | None] = ()  # for each row of logits, unless all are whole
    timing: StepTiming | None = None  # of a step that came through the relay


class StepHandle(Protocol):
    """A step that has been submitted, and that the devices may still be computing."""

    @property
    def is_ready(self) -> bool:
        """Tells whether the output should be taken before another step is submitted.

        It is true once the workers have answered, and at once for a step that no other could overlap with.
        """

    def when_ready(self, callback: Callable[[], None]) -> None:
        """Calls back, on any thread, once `is_ready` is true."""

    def result(self) -> StepOutput:
        """Waits for the step's rows, and returns an output that the caller owns, whatever has been submitted since.

        A step that asked for no rows may return before the devices have finished it.
        """

    def borrow(self) -> StepOutput:
        """Takes the place of `result` for a caller that is done with the logits before it submits another step.

        Those logits may be llama.cpp's own buffer, which saves a copy that takes longer than a greedy draw. All other
        rows are owned, and so are the logits if a later step has been submitted already. It may be called once.
        """
