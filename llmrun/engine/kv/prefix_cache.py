"""The prefix cache knows what each of the KV pool's sequences holds, and which cells they share.

A new request gets the longest computed prefix of any slot. It takes that slot over if it continues it, and otherwise
forks it. A finished request's sequence stays until its cells or its number are needed, and then the least recently
used goes first. A checkpoint is just another sequence, forked from a running one and left where it is, so no state
ever leaves its device.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llmrun.engine.kv.keys import Keys, common_prefix
from llmrun.engine.kv.slot import Slot, SlotKind
from llmrun.engine.model_runner import ModelRunner

_EXPENDABLE_CELLS = 16  # a request takes an idle slot over, if that cuts no more than these off it


class Match(NamedTuple):
    """The best prefix that the cache has for a request."""

    source: Slot
    length: int  # the cells of `source` that can be reused
    longest_seen: int  # the longest prefix of any slot, whether or not the model can go back to its end


class PrefixCache:
    """Owns the slots, and makes every fork and rewind of the runner's sequences. Only the decode thread calls it.

    It knows how many leading cells each pair of slots shares, so `used` is exactly the number of cells in the pool.
    """

    def __init__(self, runner: ModelRunner, sequences: int, capacity: int) -> None:
        self._runner = runner
        self.capacity = capacity  # cells
        self.used = 0  # cells
        self.slots = [Slot(sequence) for sequence in range(sequences)]
        self._shared = [[0] * sequences for _ in self.slots]  # the leading cells that two sequences have in common
        self._now = 0
        self._rollbacks: dict[Slot, Slot] = {}  # for a slot with a draft in it, the copy from before the draft
        # These three are for the estimate of `holes`.
        self._last_extended: Slot | None = None
        self._freed_fragments = 0
        self._most_used = 0

    @property
    def holes(self) -> int:
        """At most this many runs of free cells lie between used ones. llama.cpp fills the lowest first."""
        return min(self._freed_fragments, self._most_used - self.used)

    def match(self, wanted: Keys) -> Match:
        """Finds the longest prefix of `wanted` that a slot holds and that the model can go on from."""
        common = {slot: common_prefix(slot.keys, wanted) for slot in self.slots}
        usable = {slot: length if self._can_cut(slot, length) else 0 for slot, length in common.items()}

        def preference(slot: Slot) -> tuple[int, bool, bool]:
            return usable[slot], self._is_expendable(slot, usable[slot]), slot.in_use

        source = max(self.slots, key=preference)
        return Match(source, usable[source], max(common.values()))

    def acquire(self, match: Match) -> Slot:
        """Returns a slot that holds the match and is now in use. At least one slot must be idle."""
        source = match.source
        if not match.length:
            slot = self._eviction_order()[0]
        elif self._is_expendable(source, match.length):
            slot = source
        else:
            slot = next((each for each in self._eviction_order() if each is not source), source)
            self._touch(source)
            self._copy(source, slot)
        self._cut(slot, match.length)
        slot.in_use = True
        slot.kind = SlotKind.REQUEST
        return slot

    def extend(self, slot: Slot, keys: Keys) -> None:
        """Enters the cells of a span that is about to be submitted. The caller has called `make_room` for them."""
        slot.keys.extend(keys)
        if slot is not self._last_extended:
            slot.fragments += 1
            self._last_extended = slot
        self.used += len(keys)
        if self.used > self._most_used:
            self._most_used = self.used

    def release(self, slot: Slot) -> None:
        """Makes a slot idle. It keeps its cells for later requests."""
        slot.in_use = False
        for checkpoint in self._prefixes_of(slot, SlotKind.PROMPT):
            self._touch(checkpoint)
        self._touch(slot)

    def checkpoint(self, slot: Slot, kind: SlotKind, instead_of: Slot | None = None) -> Slot | None:
        """Keeps a running slot's present state in an idle slot, and returns that one, or None if there is none."""
        idle_prefixes = (each for each in self._prefixes_of(slot, *SlotKind) if not each.in_use)
        kept = next((each for each in idle_prefixes if len(each.keys) == len(slot.keys)), None)
        if kept and (kind is SlotKind.SPARE or kept.kind is SlotKind.BRANCH):
            kind = kept.kind  # the state is kept already, and for a better reason
        if kind is SlotKind.PROMPT:
            for earlier_turn in self._prefixes_of(slot, SlotKind.PROMPT):
                earlier_turn.kind = SlotKind.SPARE
                earlier_turn.last_used = -self._now  # older than any other
        if not kept:
            kept = instead_of or self._slot_for_checkpoint(kind)
            if not kept:
                return None
            self._copy(slot, kept)
        kept.kind = kind
        self._touch(kept)
        return kept

    def save_rollback(self, slot: Slot) -> bool:
        """Copies a slot before a draft that the model may not be able to undo. It returns False if no slot is free."""
        if slot in self._rollbacks:
            return True
        free = self.free_for_rollbacks()
        if not free:
            return False
        rollback = free[0]
        self._copy(slot, rollback)
        rollback.in_use = True
        rollback.kind = SlotKind.REQUEST
        self._rollbacks[slot] = rollback
        return True

    def free_for_rollbacks(self) -> list[Slot]:
        """Returns the idle slots, less the checkpoints that the running requests' next turns will need."""
        needed: set[Slot] = set()
        for slot in self.slots:
            if slot.in_use:
                needed.update(self._prefixes_of(slot, SlotKind.PROMPT, SlotKind.BRANCH))
        return [slot for slot in self._eviction_order() if slot not in needed]

    def drop_rejected(self, slot: Slot, length: int) -> None:
        """Keeps the first `length` cells after a draft. Where the model can't, the slot goes back to its rollback."""
        rollback = self._rollbacks.pop(slot, None)
        self._cut(slot, length)
        if rollback:
            if not slot.keys:
                self._copy(rollback, slot)
            self._cut(rollback, 0)
            rollback.in_use = False

    def cells_of(self, slots: Sequence[Slot]) -> int:
        """Counts the cells that these slots hold, and each shared cell once."""
        return sum(len(slot.keys) - self._shared_with(slot, slots[:index]) for index, slot in enumerate(slots))

    def held_by(self, match: Match, slots: Sequence[Slot]) -> int:
        """Counts the cells of the match that these slots hold too."""
        if match.source in slots:
            return match.length
        return min(match.length, self._shared_with(match.source, slots))

    def make_room(self, cells: int) -> None:
        """Trims the least recently used idle slots, until that many cells are free or none is left to free."""
        if self.used + cells <= self.capacity:
            return
        running = [slot for slot in self.slots if slot.in_use]
        for slot in self._eviction_order():
            excess = self.used + cells - self.capacity
            if excess <= 0:
                return
            if len(slot.keys) > self._shared_with(slot, running):
                length = len(slot.keys) - excess
                if length < max(self._shared[slot.sequence]):  # all that would be left is in another slot too
                    length = 0
                self._cut(slot, length)

    def clear(self) -> None:
        """Empties the pool. The slots that were in use must not be used again."""
        self._runner.clear()
        self.slots = [Slot(slot.sequence) for slot in self.slots]
        self._shared = [[0] * len(self.slots) for _ in self.slots]
        self.used = 0
        self._rollbacks = {}
        self.note_compacted()

    def note_compacted(self) -> None:
        """Records that the pool has no holes, as after restoring a saved state."""
        self._freed_fragments = 0
        self._most_used = self.used

    def _eviction_order(self) -> list[Slot]:
        """Returns the idle slots: the empty ones, and then the others from the oldest on."""
        idle = (slot for slot in self.slots if not slot.in_use)
        return sorted(idle, key=lambda slot: (bool(slot.keys), -slot.age(self._now)))

    def _slot_for_checkpoint(self, kind: SlotKind) -> Slot | None:
        """Picks the idle slot to overwrite. A spare checkpoint never takes the place of a better one."""
        protected = (SlotKind.PROMPT, SlotKind.BRANCH) if kind is SlotKind.SPARE else ()
        for slot in self._eviction_order():
            if not slot.keys or slot.kind not in protected:
                return slot
        return None

    def _touch(self, slot: Slot) -> None:
        self._now += 1
        slot.last_used = self._now

    def _prefixes_of(self, slot: Slot, *kinds: SlotKind) -> list[Slot]:
        """Returns the other slots of these kinds whose cells are all a start of this slot's."""
        shared = self._shared[slot.sequence]
        return [each for each in self.slots if each.kind in kinds and 0 < len(each.keys) == shared[each.sequence]]

    def _is_expendable(self, slot: Slot, length: int) -> bool:
        """Tells whether a request that reuses `length` cells of the slot may take it over instead of forking it."""
        return not slot.in_use and slot.kind is SlotKind.REQUEST and len(slot.keys) - length <= _EXPENDABLE_CELLS

    def _shared_with(self, slot: Slot, others: Iterable[Slot]) -> int:
        shared = self._shared[slot.sequence]
        return max((shared[other.sequence] for other in others), default=0)

    def _can_cut(self, slot: Slot, length: int) -> bool:
        return self._runner.can_rewind(slot.sequence, len(slot.keys), length)

    def _copy(self, source: Slot, target: Slot) -> None:
        if target is source:
            return
        self._cut(target, 0)
        self._runner.fork(source.sequence, target.sequence)
        target.keys = source.keys[:]
        shared = self._shared[source.sequence].copy()
        shared[source.sequence] = len(source.keys)
        self._set_shared(target, shared)

    def _cut(self, slot: Slot, length: int) -> None:
        """Shortens a slot to `length` cells, or empties it where the model can't go back that far."""
        if length == len(slot.keys):
            return
        if not (self._can_cut(slot, length) and self._runner.rewind(slot.sequence, length)):
            length = 0
            self._runner.rewind(slot.sequence, 0)
        shared = self._shared[slot.sequence]
        freed = len(slot.keys) - max(length, *shared)
        self.used -= freed
        self._freed_fragments += min(freed, max(1, slot.fragments))
        del slot.keys[length:]
        slot.fragments = min(slot.fragments, length)
        self._set_shared(slot, [min(length, each) for each in shared])

    def _set_shared(self, slot: Slot, shared: list[int]) -> None:
        """Sets the slot's row of the symmetric table, and its column."""
        self._shared[slot.sequence] = shared
        for row, length in zip(self._shared, shared, strict=True):
            row[slot.sequence] = length
