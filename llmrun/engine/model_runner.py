"""This is the seam between the engine and llama.cpp: all that the loop and the prefix cache may ask of a model.

`native/context.py` implements it.
"""

from typing import Protocol

from llmrun.types.batch import Batch, StepHandle
from llmrun.types.sequence_state import SequenceState


class ModelRunner(Protocol):
    """A KV pool that numbered sequences share. `native.context.Context` is the real one.

    Only the decode thread calls it. Lengths count cells, whatever positions the spans gave them.
    """

    @property
    def has_partial_states(self) -> bool:
        """Tells whether `save` may be asked for a partial state."""

    @property
    def snapshots(self) -> int:
        """Returns the most tokens that `undo` can take back, which is 0 on all but some recurrent models."""

    def submit(self, batch: Batch) -> StepHandle:
        """Starts a step. Steps are computed in the order in which they were submitted."""

    def can_rewind(self, sequence: int, length: int, to: int) -> bool:
        """Tells whether a sequence of `length` cells could go on from its first `to`.

        Unless the model is recurrent, it can go back into its span of the latest step.
        """

    def rewind(self, sequence: int, to: int) -> bool:
        """Keeps a sequence's first `to` cells. If the model can't, it returns False and changes nothing."""

    def undo(self, sequence: int, to: int) -> bool:
        """Takes a recurrent sequence back to `to` cells by a snapshot. If it has none, it returns False.

        It has them only until the next step, and only if all spans of its step were equally long. The first cell of
        its span stays.
        """

    def is_quick_to_fork(self, sequence: int) -> bool:
        """Tells whether `fork` would copy nothing. It copies a state that has been undone and has had no step since."""

    def fork(self, source: int, target: int) -> None:
        """Lets the empty sequence `target` share the cells of `source`."""

    def state_bytes(self, sequence: int, *, partial: bool) -> int:
        """Returns the size of what `save` would return."""

    def save(self, sequence: int, length: int, *, partial: bool) -> SequenceState:
        """Copies a sequence of `length` cells to the host."""

    def load(self, sequence: int, state: SequenceState) -> bool:
        """Makes a sequence what the saved one was. If that fails, it returns False and the sequence is empty.

        For a whole state the sequence must be empty. For a partial one it must start with the same tokens.
        """

    def clear(self) -> None:
        """Empties every sequence."""
