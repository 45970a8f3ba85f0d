"""This is the seam between the engine and llama.cpp: all that the loop and the prefix cache may ask of a model.

`native/context.py` implements it.
"""

from typing import Protocol

from llmrun.types.batch import Batch, StepHandle


class ModelRunner(Protocol):
    """A KV pool that numbered sequences share. `native.context.Context` is the real one.

    Only the decode thread calls it. Lengths count cells, whatever positions the spans gave them.
    """

    def submit(self, batch: Batch) -> StepHandle:
        """Starts a step. Steps are computed in the order in which they were submitted."""

    def can_rewind(self, sequence: int, length: int, to: int) -> bool:
        """Tells whether a sequence of `length` cells could go on from its first `to`."""

    def rewind(self, sequence: int, to: int) -> bool:
        """Keeps a sequence's first `to` cells. If the model can't, it returns False and changes nothing."""

    def fork(self, source: int, target: int) -> None:
        """Lets the empty sequence `target` share the cells of `source`."""

    def clear(self) -> None:
        """Empties every sequence."""
