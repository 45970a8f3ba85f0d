"""Keeps the books of the KV pool: what each sequence holds, and which cells they share."""

from collections.abc import Iterable, Sequence

from llmrun.engine.kv.keys import Keys
from llmrun.engine.kv.slot import Slot
from llmrun.engine.model_runner import ModelRunner
from llmrun.types.sequence_state import SequenceState


class KVPool:
    """Owns the slots, and makes every fork, rewind and load of the runner's sequences. It decides nothing.

    It knows how many leading cells each pair of slots shares, so `used` is exactly the number of cells in the pool.
    """

    def __init__(self, runner: ModelRunner, sequences: int, capacity: int) -> None:
        self._runner = runner
        self.capacity = capacity  # cells
        self.used = 0  # cells
        self.slots = [Slot(sequence) for sequence in range(sequences)]
        self._shared = [[0] * sequences for _ in self.slots]  # the leading cells that two sequences have in common
        # These three are for the estimate of `holes`.
        self._last_extended: Slot | None = None
        self._freed_fragments = 0
        self._most_used = 0

    @property
    def running(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.in_use]

    @property
    def holes(self) -> int:
        """At most this many runs of free cells lie between used ones. llama.cpp fills the lowest first."""
        return min(self._freed_fragments, self._most_used - self.used)

    def ranges_of(self, slot: Slot) -> int:
        """Estimates the runs in which the slot's cells lie, on the high side. Any slot may have cut up its window."""
        return min(len(slot.keys), 1 + sum(each.fragments for each in self.slots) + self.holes)

    def cells_of(self, slots: Sequence[Slot]) -> int:
        """Counts the cells that these slots hold, and each shared cell once."""
        return sum(len(slot.keys) - self.shared_with(slot, slots[:index]) for index, slot in enumerate(slots))

    def shared_with(self, slot: Slot, others: Iterable[Slot]) -> int:
        """Returns the most leading cells that the slot shares with one of the others."""
        shared = self._shared[slot.sequence]
        return max((shared[other.sequence] for other in others), default=0)

    def can_cut(self, slot: Slot, length: int) -> bool:
        return self._runner.can_rewind(slot.sequence, len(slot.keys), length)

    @property
    def snapshots(self) -> int:
        return self._runner.snapshots

    def is_quick_to_copy(self, slot: Slot) -> bool:
        return self._runner.is_quick_to_fork(slot.sequence)

    def extend(self, slot: Slot, keys: Keys) -> None:
        """Enters the cells of a span that is about to be submitted. The pool must have room for them."""
        slot.cells_below = max(slot.cells_below, self.used - len(slot.keys))
        slot.keys.extend(keys)
        slot.was_offered = False
        if slot is not self._last_extended:
            slot.fragments += 1
            self._last_extended = slot
        self.used += len(keys)
        if self.used > self._most_used:
            self._most_used = self.used

    def copy(self, source: Slot, target: Slot) -> None:
        """Makes `target` share all the cells of `source`, in place of its own."""
        if target is source:
            return
        self.cut(target, 0)
        self._runner.fork(source.sequence, target.sequence)
        target.keys = source.keys[:]
        target.cells_below = source.cells_below
        target.was_offered = False
        target.is_private = source.is_private
        shared = self._shared[source.sequence].copy()
        shared[source.sequence] = len(source.keys)
        self._set_shared(target, shared)

    def cut(self, slot: Slot, length: int) -> None:
        """Shortens a slot to `length` cells, or empties it where the model can't go back that far."""
        if length == len(slot.keys):
            return
        if not (self.can_cut(slot, length) and self._runner.rewind(slot.sequence, length)):
            length = 0
            self._runner.rewind(slot.sequence, 0)
        self._enter_cut(slot, length)

    def undo(self, slot: Slot, length: int) -> None:
        """Does what `cut` does, just after a step. A recurrent model may then have a snapshot to go back to."""
        if length < len(slot.keys) and self._runner.undo(slot.sequence, length):
            self._enter_cut(slot, length)
        else:
            self.cut(slot, length)

    def load_whole(self, slot: Slot, keys: Keys, state: SequenceState) -> None:
        """Fills an empty slot from a whole state. The slot stays empty if that fails, or if the pool has no room."""
        if self.used + len(keys) <= self.capacity and self._runner.load(slot.sequence, state):
            slot.fragments += self.holes
            self.extend(slot, keys)

    def load_partial(self, slot: Slot, state: SequenceState) -> None:
        """Takes a slot back to a partial state of one of its prefixes. The slot is emptied if that fails."""
        if len(slot.keys) >= state.length and self._runner.load(slot.sequence, state):
            self._enter_cut(slot, state.length)
        else:
            self._runner.rewind(slot.sequence, 0)
            self._enter_cut(slot, 0)

    def clear(self) -> None:
        """Empties the pool. The slots that were in use must not be used again."""
        self._runner.clear()
        self.slots = [Slot(slot.sequence) for slot in self.slots]
        self._shared = [[0] * len(self.slots) for _ in self.slots]
        self.used = 0
        self.note_compacted()

    def note_compacted(self) -> None:
        """Records that the pool has no holes, as after restoring a saved state."""
        self._freed_fragments = 0
        self._most_used = self.used

    def _enter_cut(self, slot: Slot, length: int) -> None:
        shared = self._shared[slot.sequence]
        freed = len(slot.keys) - max(length, *shared)
        self.used -= freed
        self._freed_fragments += min(freed, max(1, slot.fragments))
        del slot.keys[length:]
        slot.fragments = min(slot.fragments, length)
        self._set_shared(slot, [min(length, each) for each in shared])
        if not length:
            slot.cells_below = 0
        if not self.used:
            self.note_compacted()

    def _set_shared(self, slot: Slot, shared: list[int]) -> None:
        """Sets the slot's row of the symmetric table, and its column."""
        self._shared[slot.sequence] = shared
        for row, length in zip(self._shared, shared, strict=True):
            row[slot.sequence] = length
