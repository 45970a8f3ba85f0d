"""The prefix cache decides what the KV pool's sequences hold.

A new request gets the longest computed prefix of any slot. It takes that slot over if it continues it, and otherwise
forks it. A finished request's sequence stays until its cells or its number are needed, and then the least recently
used goes first. A checkpoint is another sequence, forked from a running one and left where it is, which copies nothing.
Where sequences are short, checkpoints and evicted slots go to the host cache, if that pays.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from llmrun.engine.kv.host_cache import HostCache, HostEntry, HostMatch, SavedState
from llmrun.engine.kv.keys import Keys, common_prefix, outside_images
from llmrun.engine.kv.pool import KVPool
from llmrun.engine.kv.slot import Slot, SlotKind

_EXPENDABLE_CELLS = 16  # a request takes an idle slot over, if that cuts no more than these off it

Checkpoint: TypeAlias = Slot | HostEntry


class Match(NamedTuple):
    """The best prefix that the cache has for a request."""

    source: Slot | None  # the slot with its cells, or None if they are in the host cache
    length: int  # the cells that can be reused
    longest_seen: int  # the longest prefix that is cached, whether or not the model can go back to its end
    on_host: HostMatch | None = None  # what must be loaded


class PrefixCache:
    """Gives requests their slots, and evicts idle ones. Only the decode thread calls it.

    With `rollbacks`, the model can't undo a draft, so checkpoints leave a sequence free for a copy from before it.
    """

    def __init__(self, pool: KVPool, host: HostCache, rollbacks: bool = False) -> None:
        self.pool = pool
        self.host = host
        self.needs_rollbacks = rollbacks
        self.now = 0  # the clock of `last_used`
        self._rollbacks: dict[Slot, Slot] = {}  # for a slot with a draft in it, the copy from before the draft

    def match(self, wanted: Keys) -> Match:
        """Finds the longest prefix of `wanted` that is cached and that the model can go on from."""
        slots = self.pool.slots
        common = {slot: common_prefix(slot.keys, wanted) for slot in slots}
        usable = {slot: length if self.pool.can_cut(slot, length) else 0 for slot, length in common.items()}
        source = max(slots, key=lambda slot: (usable[slot], self._is_expendable(slot, usable[slot]), slot.in_use))
        held = max(common.values())
        on_host, longest_on_host = self.host.match(wanted, held, usable[source])
        longest_seen = max(held, longest_on_host)
        if not on_host:
            return Match(source, usable[source], longest_seen)
        if on_host.whole:
            return Match(None, on_host.length, longest_seen, on_host)
        holders = (slot for slot in slots if common[slot] >= on_host.length)
        return Match(max(holders, key=lambda slot: slot.last_used), on_host.length, longest_seen, on_host)

    def acquire(self, match: Match) -> Slot:
        """Returns a slot that holds the match, unless loading it fails, and is now in use. One must be idle."""
        source = match.source if match.length else None
        if source and self._continues(source, match):
            slot = source
        else:
            slot = min(self._eviction_order(), key=lambda each: each is source)  # the source only if no other is idle
            self.host.offer(slot, kept=match.length if slot is source else 0)
            if source:
                self._touch(source)
                self.pool.copy(source, slot)
            else:
                self.pool.cut(slot, 0)
        slot.in_use = True
        slot.kind = SlotKind.REQUEST
        if match.on_host:
            self._load(slot, match.on_host)
        self.pool.cut(slot, min(match.length, len(slot.keys)))
        return slot

    def release(self, slot: Slot) -> None:
        """Makes a slot idle. It keeps its cells for later requests."""
        slot.in_use = False
        checkpoints = self._checkpoints_of(slot)
        branches = [each for each in checkpoints if isinstance(each, HostEntry) and each.kind is SlotKind.BRANCH]
        if branches:  # the last may be the start of a tool loop
            self._touch(max(branches, key=lambda each: len(each.keys)))
        for checkpoint in checkpoints:
            if checkpoint.kind is SlotKind.PROMPT:
                self._touch(checkpoint)
        self._touch(slot)

    def last_prompt_or_branch(self, slot: Slot) -> Checkpoint | None:
        """Returns the longest checkpoint of either kind that the slot starts with."""
        kinds = (SlotKind.PROMPT, SlotKind.BRANCH)
        found = (each for each in self._checkpoints_of(slot) if each.kind in kinds)
        return max(found, key=lambda each: len(each.keys), default=None)

    def keep_as_branch(self, checkpoint: Checkpoint) -> None:
        """Lets a prompt's checkpoint outlast those of later prompts, in the host cache, if a copy pays."""
        checkpoint.opens_turn = False
        if isinstance(checkpoint, HostEntry):
            checkpoint.kind = SlotKind.BRANCH
        else:
            self.host.save_checkpoint(checkpoint, SlotKind.BRANCH)

    def checkpoint(self, slot: Slot, kind: SlotKind, instead_of: Checkpoint | None = None) -> Checkpoint | None:
        """Keeps a running slot's present state, and returns where. If it returns None, nothing has changed."""
        earlier = self._checkpoints_of(slot)
        kept = next((each for each in earlier if len(each.keys) == len(slot.keys)), None)
        if kept and (kind is SlotKind.SPARE or kept.kind is SlotKind.BRANCH):
            kind = kept.kind  # the state is kept already, and for a better reason
        earlier_turns = [each for each in earlier if kind is SlotKind.PROMPT and each.kind is kind and each is not kept]
        if not kept:
            kept = self._new_checkpoint(slot, kind, instead_of, earlier_turns)
            if not kept:
                return None
        for earlier_turn in earlier_turns:
            earlier_turn.kind = SlotKind.SPARE
            earlier_turn.last_used = -self.now  # older than any other
            if isinstance(earlier_turn, Slot):
                earlier_turn.was_offered = True  # it isn't worth saving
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
        self.host.offer(free[0])
        self._copy_to_rollback(slot, free[0])
        return True

    def move_rollback(self, slot: Slot, length: int) -> bool:
        """Has a copy of the slot's first `length` cells keep their sliding window from being reused by later steps.

        Where the slot can no longer go back that far, an earlier copy stays. It returns False if there is no copy.
        """
        rollback = self._rollbacks.get(slot)
        if (rollback and len(rollback.keys) == length) or not self.pool.can_cut(slot, length):
            return bool(rollback)
        rollback = rollback or self.unneeded_slot()
        if not rollback:
            return False
        self._copy_to_rollback(slot, rollback)
        self.pool.cut(rollback, length)
        return True

    def unneeded_slot(self) -> Slot | None:
        """Returns an idle slot whose loss would cost no conversation its cache, if there is one."""
        return next((slot for slot in self._eviction_order() if not slot.keys or slot.kind is SlotKind.SPARE), None)

    def free_for_rollbacks(self) -> list[Slot]:
        """Returns the idle slots, less the checkpoints that the running requests' next turns will need."""
        needed: set[Slot] = set()
        for slot in self.pool.running:
            needed.update(each for each in self._prefixes_of(slot) if each.kind in (SlotKind.PROMPT, SlotKind.BRANCH))
        return [slot for slot in self._eviction_order() if slot not in needed]

    def drop_rejected(self, slot: Slot, length: int) -> None:
        """Keeps the first `length` cells after a draft. Where the model can't, the slot goes back to its rollback."""
        rollback = self._rollbacks.pop(slot, None)
        self.pool.undo(slot, length)
        if rollback:
            if not slot.keys:
                self.pool.copy(rollback, slot)
            self.pool.cut(rollback, 0)
            rollback.in_use = False

    def held_by(self, match: Match, slots: Sequence[Slot]) -> int:
        """Counts the cells of the match that these slots hold too."""
        if not match.source:
            return 0
        if match.source in slots:
            return match.length
        return min(match.length, self.pool.shared_with(match.source, slots))

    def make_room(self, cells: int) -> None:
        """Trims the least recently used idle slots, until that many cells are free or none is left to free."""
        pool = self.pool
        if pool.used + cells <= pool.capacity:
            return
        running = pool.running
        for slot in self._eviction_order():
            excess = pool.used + cells - pool.capacity
            if excess <= 0:
                return
            if len(slot.keys) > pool.shared_with(slot, running):
                length = outside_images(slot.keys, len(slot.keys) - excess)
                if length < pool.shared_with(slot, pool.slots):  # all that would be left is in another slot too
                    length = 0
                self.host.offer(slot)
                pool.cut(slot, length)

    def clear(self) -> None:
        """Empties the pool, but not the host cache. The slots that were in use must not be used again."""
        self.pool.clear()
        self._rollbacks = {}

    def _copy_to_rollback(self, slot: Slot, rollback: Slot) -> None:
        self.pool.copy(slot, rollback)
        rollback.in_use = True
        rollback.kind = SlotKind.REQUEST
        self._rollbacks[slot] = rollback

    def _continues(self, source: Slot, match: Match) -> bool:
        """Tells whether a request takes the source over, since what that cuts off is of no use to another."""
        if self._is_expendable(source, match.length):
            return True
        # This is the next turn, or a repeat, and the reply that would be kept costs another conversation its slot.
        checkpoint = match.on_host.partial if match.on_host else None
        is_next_turn = bool(checkpoint and checkpoint.kind is SlotKind.PROMPT)
        is_idle_request = not source.in_use and source.kind is SlotKind.REQUEST
        return is_next_turn and is_idle_request and all(slot.keys for slot in self.pool.slots)

    def _load(self, slot: Slot, match: HostMatch) -> None:
        if match.whole:
            self.make_room(len(match.whole.keys))
            if state := match.whole.read():
                self.pool.load_whole(slot, match.whole.keys, state)
            self._touch(match.whole)
        if match.partial:
            if state := match.partial.read():
                self.pool.load_partial(slot, state)
            else:
                self.pool.cut(slot, 0)
            self._touch(match.partial)
            if match.whole and match.whole.kind is SlotKind.REQUEST and match.partial.kind is SlotKind.PROMPT:
                match.whole.kind = SlotKind.SPARE  # the conversation goes on without that reply

    def _new_checkpoint(
        self, slot: Slot, kind: SlotKind, instead_of: Checkpoint | None, outdated: Sequence[Checkpoint]
    ) -> Checkpoint | None:
        """Forks the slot into one that holds little of value. Failing that it asks the host, and then evicts a slot."""
        idle = self._eviction_order()
        free = [each for each in idle if not each.keys or each.kind is SlotKind.SPARE or each in outdated]
        reserved = 1 if self.needs_rollbacks else 0
        if isinstance(instead_of, Slot):
            target = instead_of
        elif len(free) > reserved:
            target = free[0]
            if target not in outdated:
                self.host.offer(target)
        elif entry := self.host.save_checkpoint(slot, kind):
            self.host.drop(instead_of)
            return entry
        else:
            # A spare checkpoint never takes the place of a better one.
            protected = (SlotKind.PROMPT, SlotKind.BRANCH) if kind is SlotKind.SPARE else ()
            victims = free or [each for each in idle if each.kind not in protected]
            # Saving the victim would cost more than the copy that has just been found not to pay.
            if not victims or (not free and self.host.would_save(victims[0])):
                return None
            target = victims[0]
        self.pool.copy(slot, target)
        if isinstance(instead_of, HostEntry):
            self.host.drop(instead_of)
        return target

    def _eviction_order(self) -> list[Slot]:
        """Returns the idle slots: the empty ones, and then the others from the oldest on."""
        idle = (slot for slot in self.pool.slots if not slot.in_use)
        return sorted(idle, key=lambda slot: (bool(slot.keys), -slot.age(self.now)))

    def _touch(self, cached: Slot | SavedState) -> None:
        self.now += 1
        cached.last_used = self.now

    def _prefixes_of(self, slot: Slot) -> list[Slot]:
        """Returns the idle slots whose cells are all a start of this one's."""
        idle = (each for each in self.pool.slots if each.keys and not each.in_use)
        return [each for each in idle if len(each.keys) == self.pool.shared_with(slot, [each])]

    def _checkpoints_of(self, slot: Slot) -> list[Checkpoint]:
        return [*self._prefixes_of(slot), *self.host.prefixes_of(slot.keys)]

    def _is_expendable(self, slot: Slot, length: int) -> bool:
        """Tells whether a request that reuses `length` cells of the slot may take it over instead of forking it."""
        return not slot.in_use and slot.kind is SlotKind.REQUEST and len(slot.keys) - length <= _EXPENDABLE_CELLS
