"""Keeps the books of llama.cpp's snapshots (`n_rs_seq`), by which a recurrent state goes back into its latest span.

llama.cpp accepts two things that then give wrong logits, and this module rules both out:

- It goes back after another ubatch has moved the state and left its snapshots behind.
- It forks a sequence that has gone back, and the fork gets the state from before that.
"""

from llmrun.config.architectures import IGNORE_CHOSEN_OUTPUTS, MIX_UP_SEQUENCES
from llmrun.errors import EngineError
from llmrun.native.model import NativeModel
from llmrun.native.state_io import read_state, write_state
from llmrun.types.batch import Batch


class Snapshots:
    """Knows which of a context's sequences have snapshots, and which have gone back to one since their last step."""

    def __init__(self, model: NativeModel, count: int) -> None:
        splits_steps = model.architecture in (*MIX_UP_SEQUENCES, *IGNORE_CHOSEN_OUTPUTS)
        self.count = 0 if splits_steps else count  # the most tokens that can be undone
        self.undone: set[int] = set()
        self._starts: dict[int, int] = {}  # of the spans that have snapshots, by sequence

    def note_call(self, spans: Batch) -> None:
        """Notes a call to `llama_decode`. It is one ubatch only if its spans are equally long."""
        lengths = {len(span.inputs) for span in spans}
        has_snapshots = len(lengths) == 1 and max(lengths) <= self.count + 1
        self._starts = {span.sequence: span.start for span in spans} if has_snapshots else {}
        self.undone.difference_update(span.sequence for span in spans)

    def reaches(self, sequence: int, length: int) -> bool:
        """Tells whether the sequence has a snapshot from when it had that many cells."""
        return length > self._starts.get(sequence, length)

    def note_undone(self, sequence: int) -> None:
        del self._starts[sequence]
        self.undone.add(sequence)

    def prepare_fork(self, context: int, sequence: int) -> None:
        """Makes the snapshot that a sequence has gone back to its state, by saving and loading it."""
        if sequence in self.undone:
            state = read_state(context, sequence, partial=True)
            if not write_state(context, sequence, state, partial=True):
                raise EngineError("llama.cpp failed to copy a sequence.")
        self.forget(sequence)

    def forget(self, sequence: int) -> None:
        """Notes that the sequence's state has been replaced."""
        self._starts.pop(sequence, None)
        self.undone.discard(sequence)

    def clear(self) -> None:
        self._starts = {}
        self.undone = set()
