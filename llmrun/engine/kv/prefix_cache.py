"""Which tokens each of the KV pool's sequences holds, and which cells they share.

A finished request's sequence stays. A checkpoint is just another sequence, forked from a running one and left where it
is, so no state ever leaves its device.
"""

import enum
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from llmrun.engine.model_runner import ModelRunner

Tokens: TypeAlias = "array[int]"

_EXPENDABLE_TOKENS = 16  # a request takes an idle slot over, if that cuts no more than these off it


class Kind(enum.Enum):
    """What a slot holds. Those that aren't running or finished are checkpoints."""

    REQUEST = enum.auto()
    PROMPT = enum.auto()  # near a prompt's end
    BRANCH = enum.auto()  # where prompts part
    SPARE = enum.auto()  # that would only save a little more than another


# Where sequences are few, a conversation should keep the one from which any next turn can go on.
_AGEING = {Kind.REQUEST: 3, Kind.PROMPT: 1, Kind.BRANCH: 1, Kind.SPARE: 8}
_AGE_AT_FIRST = 4


@dataclass(eq=False)
class Slot:
    sequence: int
    tokens: Tokens = field(default_factory=lambda: array("i"))  # those whose KV is in the pool
    in_use: bool = False
    kind: Kind = Kind.REQUEST
    last_used: int = 0
    pieces: int = 0  # into which other slots' cells have cut its own


class Match(NamedTuple):
    source: Slot
    length: int  # that can be reused
    seen: int  # the longest that any slot shares, whether or not the model can go back there


class PrefixCache:
    def __init__(self, runner: ModelRunner, sequences: int, capacity: int) -> None:
        self._runner, self.capacity = runner, capacity
        self._now = 0
        self.slots = [Slot(sequence) for sequence in range(sequences)]
        self._shared = [[0] * sequences for _ in self.slots]  # the leading cells that two sequences have in common
        self.used = 0  # cells
        self._last_extended: Slot | None = None
        self._freed_pieces = self._most_used = 0
        self._marks: dict[Slot, Slot] = {}

    @property
    def holes(self) -> int:
        """At most this many runs of free cells lie between used ones. llama.cpp fills the lowest first."""
        return min(self._freed_pieces, self._most_used - self.used)

    def match(self, wanted: Tokens) -> Match:
        common = {slot: common_prefix(slot.tokens, wanted) for slot in self.slots}
        usable = {slot: length if self._can_cut(slot, length) else 0 for slot, length in common.items()}
        source = max(self.slots, key=lambda slot: (usable[slot], self._is_expendable(slot, usable[slot]), slot.in_use))
        return Match(source, usable[source], max(common.values()))

    def acquire(self, match: Match) -> Slot:
        """An idle slot, holding the match. One slot must be idle."""
        source, length, _ = match
        if not length:
            slot = self._idle_by_age()[0]
        elif self._is_expendable(source, length):
            slot = source
        else:
            slot = next((each for each in self._idle_by_age() if each is not source), source)
            self._touch(source)
            self._copy(source, slot)
        self._cut(slot, length)
        slot.in_use, slot.kind = True, Kind.REQUEST
        return slot

    def extend(self, slot: Slot, tokens: Sequence[int]) -> None:
        """For a step that is about to be run, after `make_room`."""
        slot.tokens.extend(tokens)
        slot.pieces += slot is not self._last_extended
        self._last_extended = slot
        self.used += len(tokens)
        self._most_used = max(self._most_used, self.used)

    def checkpoint(self, slot: Slot, kind: Kind, instead_of: Slot | None = None) -> Slot | None:
        """Keeps a running slot's present state, if there is an idle slot to keep it in."""
        earlier = [each for each in self._checkpoints_in(slot, *Kind) if not each.in_use]
        if kept := next((each for each in earlier if len(each.tokens) == len(slot.tokens)), None):
            kind = kept.kind if kind is Kind.SPARE or kept.kind is Kind.BRANCH else kind
        if kind is Kind.PROMPT:
            for each in self._checkpoints_in(slot, Kind.PROMPT):  # of the conversation's earlier turns
                each.kind, each.last_used = Kind.SPARE, -self._now
        if not kept:
            above_it = (Kind.PROMPT, Kind.BRANCH) if kind is Kind.SPARE else ()
            idle = (each for each in self._idle_by_age() if not (each.tokens and each.kind in above_it))
            if not (kept := instead_of or next(idle, None)):
                return None
            self._copy(slot, kept)
        kept.kind = kind
        self._touch(kept)
        return kept

    def mark(self, slot: Slot) -> bool:
        """Before a draft, on a model that may not be able to undo it. False if there is no idle slot to do that in."""
        if slot not in self._marks and (idle := self.free_for_marks()):
            self._copy(slot, mark := idle[0])
            mark.in_use, mark.kind, self._marks[slot] = True, Kind.REQUEST, mark
        return slot in self._marks

    def free_for_marks(self) -> list[Slot]:
        """Not the checkpoints that the running requests' next turns will need."""
        running = (slot for slot in self.slots if slot.in_use)
        needed = {each for slot in running for each in self._checkpoints_in(slot, Kind.PROMPT, Kind.BRANCH)}
        return [slot for slot in self._idle_by_age() if slot not in needed]

    def settle(self, slot: Slot, length: int) -> None:
        """After a draft: keeps that many tokens, or else those up to the mark."""
        mark = self._marks.pop(slot, None)
        self._cut(slot, length)
        if mark:
            if not slot.tokens:
                self._copy(mark, slot)
            self._cut(mark, 0)
            mark.in_use = False

    def release(self, slot: Slot) -> None:
        slot.in_use = False
        for each in (*self._checkpoints_in(slot, Kind.PROMPT), slot):
            self._touch(each)

    def cells_of(self, slots: Sequence[Slot]) -> int:
        return sum(len(slot.tokens) - self._shared_with(slot, slots[:at]) for at, slot in enumerate(slots))

    def held_by(self, match: Match, slots: Sequence[Slot]) -> int:
        """How many of the match's cells are those slots' too."""
        return match.length if match.source in slots else min(match.length, self._shared_with(match.source, slots))

    def make_room(self, cells: int) -> None:
        """Trims the least recently used idle slots, until that many cells are free or none is left to free."""
        if self.used + cells <= self.capacity:
            return
        running = [slot for slot in self.slots if slot.in_use]
        for slot in self._idle_by_age():
            if (excess := self.used + cells - self.capacity) <= 0:
                return
            if len(slot.tokens) > self._shared_with(slot, running):
                length = len(slot.tokens) - excess
                self._cut(slot, length if length >= max(self._shared[slot.sequence]) else 0)

    def clear(self) -> None:
        """Slots that are in use become void."""
        self._runner.clear()
        self.slots = [Slot(slot.sequence) for slot in self.slots]
        self._shared = [[0] * len(self.slots) for _ in self.slots]
        self.used, self._marks = 0, {}
        self.compacted()

    def compacted(self) -> None:
        self._freed_pieces, self._most_used = 0, self.used

    def _idle_by_age(self) -> list[Slot]:
        idle = (slot for slot in self.slots if not slot.in_use)
        return sorted(idle, key=lambda slot: (bool(slot.tokens), -self._age(slot)))

    def _age(self, slot: Slot) -> int:
        return (self._now - slot.last_used + _AGE_AT_FIRST) * _AGEING[slot.kind]

    def _touch(self, slot: Slot) -> None:
        self._now += 1
        slot.last_used = self._now

    def _checkpoints_in(self, slot: Slot, *kinds: Kind) -> list[Slot]:
        """Those that are a start of it."""
        shared = self._shared[slot.sequence]
        return [each for each in self.slots if each.kind in kinds and 0 < len(each.tokens) == shared[each.sequence]]

    def _is_expendable(self, slot: Slot, length: int) -> bool:
        return not slot.in_use and slot.kind is Kind.REQUEST and len(slot.tokens) - length <= _EXPENDABLE_TOKENS

    def _shared_with(self, slot: Slot, others: Iterable[Slot]) -> int:
        shared = self._shared[slot.sequence]
        return max((shared[other.sequence] for other in others), default=0)

    def _can_cut(self, slot: Slot, length: int) -> bool:
        return self._runner.can_rewind(slot.sequence, len(slot.tokens), length)

    def _copy(self, source: Slot, target: Slot) -> None:
        if target is not source:
            self._cut(target, 0)
            self._runner.fork(source.sequence, target.sequence)
            target.tokens = source.tokens[:]
            shared = self._shared[source.sequence].copy()
            shared[source.sequence] = len(source.tokens)
            self._set_shared(target, shared)

    def _cut(self, slot: Slot, length: int) -> None:
        """To `length` tokens, or to none where the model can't go back that far."""
        if length == len(slot.tokens):
            return
        if not (self._can_cut(slot, length) and self._runner.rewind(slot.sequence, length)):
            length = 0
            self._runner.rewind(slot.sequence, 0)
        shared = self._shared[slot.sequence]
        freed = len(slot.tokens) - max(length, *shared)
        self.used -= freed
        self._freed_pieces += min(freed, max(1, slot.pieces))
        del slot.tokens[length:]
        slot.pieces = min(slot.pieces, length)
        self._set_shared(slot, [min(length, each) for each in shared])

    def _set_shared(self, slot: Slot, shared: list[int]) -> None:
        self._shared[slot.sequence] = shared
        for row, length in zip(self._shared, shared, strict=True):
            row[slot.sequence] = length


def common_prefix(a: Tokens, b: Tokens) -> int:
    if not (length := min(len(a), len(b))):
        return 0
    differs = np.frombuffer(a, np.intc, length) != np.frombuffer(b, np.intc, length)
    first = int(differs.argmax())
    return first if differs[first] else length
