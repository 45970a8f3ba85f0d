"""Keeps checkpoints and evicted sequences in the host's RAM, where copying them is quicker than computing them again.

On a sliding-window or recurrent model each sequence takes hundreds of megabytes of a GPU, so there are few.
States on disk are matched here too, as entries that take longer to load.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from llmrun.engine.kv.disk_cache import DiskCache, DiskEntry
from llmrun.engine.kv.keys import Keys, common_prefix
from llmrun.engine.kv.pool import KVPool
from llmrun.engine.kv.slot import Slot, SlotKind
from llmrun.engine.model_runner import ModelRunner
from llmrun.system.ram import free_ram_bytes
from llmrun.types.sequence_state import SequenceState

_MOST_ENTRIES = 64  # each is compared with each new prompt
_UNNOTICED_S = 0.002  # a copy as quick as this needn't pay for itself
_SPARE_USE_CHANCE = 0.1  # that a later prompt goes on from a spare checkpoint
_LEAST_EVICTED_CELLS = 16  # a slot that holds no more of its own isn't worth an entry


class CopyCosts(NamedTuple):
    """Gives the two times that decide whether a copy pays."""

    copy_s: Callable[[int, int], float]  # for that many bytes, in that many ranges of the pool
    token_s: Callable[[], float]  # to compute one cell of a prompt


@dataclass(eq=False)
class HostEntry:
    """One saved state, with the keys of its cells."""

    keys: Keys
    state: SequenceState
    kind: SlotKind
    last_used: int  # on the prefix cache's clock
    opens_turn: bool  # as a slot's
    is_private: bool  # likewise

    read_s = 0.0

    @property
    def is_partial(self) -> bool:
        return self.state.is_partial

    @property
    def size_bytes(self) -> int:
        return self.state.size_bytes

    def read(self) -> SequenceState:
        return self.state


SavedState: TypeAlias = HostEntry | DiskEntry


class HostMatch(NamedTuple):
    """A prefix that can be had by loading one entry or two."""

    length: int
    whole: SavedState | None  # if it is None, a slot has the cells
    partial: SavedState | None  # to be loaded over those cells


class HostCache:
    """Owns the saved states, which never take more than `most_bytes`. With 0 it saves nothing.

    Only the prefix cache and `KVOffload` call it, between steps.
    """

    def __init__(
        self,
        pool: KVPool,
        runner: ModelRunner,
        costs: CopyCosts,
        most_bytes: int,
        checkpoints: bool,
        window: int = 0,
        disk: DiskCache | None = None,
    ) -> None:
        self._disk = disk
        self._pool = pool
        self._runner = runner
        self._costs = costs
        self.most_bytes = most_bytes
        self._needs_checkpoints = checkpoints  # whether the model can go on only from the end of a state
        self._window = window  # the model's sliding window in cells, or 0
        self.entries: list[HostEntry] = []

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.entries)

    def match(self, wanted: Keys, held: int, usable: int) -> tuple[HostMatch | None, int]:
        """Returns the prefix of `wanted` that saves the most time, if any does, and the longest that an entry has.

        Some slot holds the first `held` cells, and the model can go on from `usable` of them as they are.
        """
        saved: list[SavedState] = [*self.entries, *(self._disk.entries if self._disk else ())]
        common = {entry: common_prefix(entry.keys, wanted) for entry in saved}
        best = None
        best_gain_s = -_UNNOTICED_S
        for match in self._matches(common, held):
            if match.length > usable:
                loaded = [entry for entry in (match.whole, match.partial) if entry]
                load_s = self._costs.copy_s(sum(entry.size_bytes for entry in loaded), 0)
                load_s += sum(entry.read_s for entry in loaded)
                gain_s = (match.length - usable) * self._costs.token_s() - load_s
                if gain_s > best_gain_s:
                    best = match
                    best_gain_s = gain_s
        return best, max(common.values(), default=0)

    def prefixes_of(self, keys: Keys) -> list[HostEntry]:
        """Returns the entries whose cells are all a start of these."""
        return [entry for entry in self.entries if common_prefix(entry.keys, keys) == len(entry.keys)]

    def save_checkpoint(self, slot: Slot, kind: SlotKind) -> HostEntry | None:
        """Saves a slot's present state, if that beats computing it again from the checkpoint before."""
        if not self.most_bytes:
            return None
        partial = self._runner.has_partial_states
        cells = len(slot.keys) - self._checkpoint_before(slot, kind, len(slot.keys))
        if kind is SlotKind.SPARE:
            cells = math.ceil(cells * _SPARE_USE_CHANCE)
        return self._save(slot, kind, partial) if self._pays(slot, partial, cells) else None

    def would_save(self, slot: Slot) -> bool:
        """Tells whether `offer` would copy the slot."""
        return self._pays(slot, *self._loss(slot, kept=0))

    def is_quick_for(self, slot: Slot) -> bool:
        """Tells whether copying the whole slot would beat computing it again, whatever is cached elsewhere."""
        return self._pays(slot, False, len(slot.keys))

    def offer(self, slot: Slot, kept: int = 0) -> None:
        """Saves an idle slot that is about to lose all but its first `kept` cells, if that beats computing them."""
        partial, cells = self._loss(slot, kept)
        if self._pays(slot, partial, cells):
            self._save(slot, slot.kind, partial)
        slot.was_offered = True

    def compact(self, slot: Slot) -> None:
        """Moves a slot's cells to the lowest free ones, if a copy fits beside the entries and beats computing them."""
        size_bytes = self._runner.state_bytes(slot.sequence, partial=False)
        if self.is_quick_for(slot) and self.size_bytes + size_bytes <= self._room_bytes():
            keys = slot.keys[:]
            state = self._runner.save(slot.sequence, len(keys), partial=False)
            self._pool.cut(slot, 0)
            self._pool.load_whole(slot, keys, state)

    def drop(self, entry: HostEntry | None) -> None:
        self.entries = [each for each in self.entries if each is not entry]

    def shrink(self, most_bytes: float, most_entries: int = _MOST_ENTRIES) -> None:
        """Drops spare checkpoints, and then the least recently used entries, until the rest is within both bounds."""
        self.entries.sort(key=lambda entry: (entry.kind is not SlotKind.SPARE, entry.last_used))
        while self.entries and (self.size_bytes > most_bytes or len(self.entries) > most_entries):
            del self.entries[0]

    def move_to(self, file: IO[bytes]) -> None:
        """Writes the states into an empty file and maps them from there, so that they hold no RAM of their own."""
        for entry in self.entries:
            file.write(entry.state.data.data)
            file.write(entry.state.head_data.data)
        file.flush()
        mapped = np.memmap(file, np.uint8, "r")
        start = 0
        for entry in self.entries:
            data, head_data = np.split(mapped[start : start + entry.size_bytes], [entry.state.data.size])
            entry.state = entry.state._replace(data=data, head_data=head_data)
            start += entry.size_bytes

    def _matches(self, common: dict[SavedState, int], held: int) -> Iterator[HostMatch]:
        """Yields each way to load a prefix. `common` has the leading cells that each entry has of the wanted ones."""
        if not common:
            return
        room = self._pool.capacity - self._pool.cells_of(self._pool.running)
        wholes = [entry for entry in common if not entry.is_partial and len(entry.keys) <= room]
        for entry in wholes:
            if common[entry] == len(entry.keys) or not self._needs_checkpoints:
                yield HostMatch(common[entry], entry, None)
        for entry, length in common.items():
            if not entry.is_partial or length < len(entry.keys):
                continue
            if length <= held:
                yield HostMatch(length, None, entry)
            else:
                yield from (HostMatch(length, whole, entry) for whole in wholes if common[whole] >= length)

    def _loss(self, slot: Slot, kept: int) -> tuple[bool, int]:
        """Returns whether a partial state would do for an idle slot, and the cells that a copy would save computing."""
        length = len(slot.keys)
        if not self.most_bytes or slot.was_offered or length <= _LEAST_EVICTED_CELLS:
            return False, 0
        elsewhere = in_newer = kept
        for other, common in self._other_holders(slot):
            elsewhere = max(elsewhere, common)
            if other.last_used > slot.last_used or (isinstance(other, Slot) and other.in_use):
                in_newer = max(in_newer, common)
        if self._needs_checkpoints:
            if elsewhere == length:
                return self._runner.has_partial_states, length - self._checkpoint_before(slot, slot.kind, length)
            # An earlier turn's cells are of use only up to a checkpoint that will last.
            elsewhere = max(in_newer, self._checkpoint_before(slot, slot.kind, elsewhere))
        if slot.kind is SlotKind.SPARE or length - elsewhere <= _LEAST_EVICTED_CELLS:
            return False, 0
        return False, length - elsewhere

    def _other_holders(self, slot: Slot) -> Iterator[tuple[Slot | HostEntry, int]]:
        """Yields the other slots and the whole states, each with the leading cells that it has of this slot's."""
        for other in self._pool.slots:
            common = common_prefix(other.keys, slot.keys)
            # Its own checkpoints don't count. They are evicted next, and would then have to be saved whole.
            is_own_checkpoint = not other.in_use and common == len(other.keys) < len(slot.keys)
            if other is not slot and not is_own_checkpoint:
                yield other, common
        for entry in self.entries:
            if not entry.is_partial and entry.kind is not SlotKind.SPARE:
                yield entry, common_prefix(entry.keys, slot.keys)

    def _checkpoint_before(self, slot: Slot, kind: SlotKind, end: int) -> int:
        """Returns the length of the longest prefix of the slot, up to `end`, whose state is kept elsewhere.

        Spare checkpoints are soon evicted, so they count only for another of their kind.
        """
        counts_spares = kind is SlotKind.SPARE
        idle = (each for each in self._pool.slots if not each.in_use and each is not slot)
        kept: list[Slot | HostEntry] = [each for each in idle if self._pool.shared_with(each, [slot]) == len(each.keys)]
        kept += self.prefixes_of(slot.keys)
        lengths = [len(each.keys) for each in kept if counts_spares or each.kind is not SlotKind.SPARE]
        return max((length for length in lengths if length <= end), default=0)

    def _pays(self, slot: Slot, partial: bool, cells: int) -> bool:
        """Tells whether the slot's state fits, and takes under half as long to save as that many cells to compute."""
        if not (cells and self.most_bytes):
            return False
        size_bytes = self._runner.state_bytes(slot.sequence, partial=partial)
        limit_s = max(_UNNOTICED_S, cells * self._costs.token_s() / 2)  # the other half is for loading
        ranges = self._pool.ranges_of(slot)
        if partial:  # it has no cells but the window's, and a recurrent state is one piece
            ranges = min(ranges, max(1, self._window))
        return size_bytes <= self.most_bytes and self._costs.copy_s(size_bytes, ranges) <= limit_s

    def _room_bytes(self) -> float:
        """Returns the most that all copies may take now. Other programs may have taken RAM since the plan was made."""
        return min(self.most_bytes, (self.size_bytes + free_ram_bytes()) / 2)

    def _save(self, slot: Slot, kind: SlotKind, partial: bool) -> HostEntry | None:
        size_bytes = self._runner.state_bytes(slot.sequence, partial=partial)
        room_bytes = self._room_bytes()
        if size_bytes > room_bytes:
            return None
        if not partial and kind is SlotKind.REQUEST:
            for earlier_turn in self.prefixes_of(slot.keys):
                if earlier_turn.kind is SlotKind.REQUEST:
                    self.drop(earlier_turn)
        self.shrink(room_bytes - size_bytes, _MOST_ENTRIES - 1)
        state = self._runner.save(slot.sequence, len(slot.keys), partial=partial)
        if state.size_bytes > room_bytes:  # with a draft head, the size above was an estimate
            return None
        self.shrink(room_bytes - state.size_bytes)
        entry = HostEntry(slot.keys[:], state, kind, slot.last_used, slot.opens_turn, slot.is_private)
        self.entries.append(entry)
        return entry
