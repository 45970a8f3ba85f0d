"""Decides which cached prefixes go to the disk, and writes them while the engine is idle and before it ends.

A conversation is written once the cells that the disk lacks have taken seconds to compute, and longer than writing and
reading all of it would. So an agent's short turns don't write its whole context again and again.
"""

import os
from collections.abc import Callable, Iterator

from llmrun.engine.kv.disk_cache import DiskCache, DiskEntry, disk_s, fits_in_ram
from llmrun.engine.kv.host_cache import CopyCosts, HostEntry
from llmrun.engine.kv.keys import Keys, common_prefix, count_image_cells
from llmrun.engine.kv.prefix_cache import PrefixCache
from llmrun.engine.kv.slot import Slot, SlotKind
from llmrun.engine.model_runner import ModelRunner
from llmrun.store import prefix_files

LEAST_S_VARIABLE = "_LLMRUN_DISK_LEAST_S"  # replaces _LEAST_S. With 0, all is written, whatever it costs.

_LEAST_S = 2.0

_Cached = Slot | HostEntry


class DiskSaver:
    """Writes in passes over the slots and the host cache. The decode thread calls it, with no step in flight.

    `announce` is told whenever it starts or ceases to be likely that a pass would write something.
    """

    def __init__(
        self,
        disk: DiskCache,
        cache: PrefixCache,
        runner: ModelRunner,
        costs: CopyCosts,
        checkpoints: bool,
        announce: Callable[[bool], None],
    ) -> None:
        self._disk = disk
        self._cache = cache
        self._runner = runner
        self._costs = costs
        self._needs_checkpoints = checkpoints
        self._announce = announce
        self._least_s = float(os.environ.get(LEAST_S_VARIABLE, _LEAST_S))
        self._computed_cells = 0  # since the last pass
        self._unsaved_s = 0.0  # the most that any conversation lacked on the disk after the last pass, and images since
        self._image_cell_s = 0.0  # to encode one cell of the latest image
        self._pass: Iterator[None] | None = None
        self.is_due = False  # whether a pass is, or is under way

    def note_step(self, cells: int) -> None:
        """Notes a step, even while others are in flight. A pass that was under way starts again later."""
        self._pass = None
        self._computed_cells += cells
        if not self.is_due and self._unsaved_s + self._computed_cells * self._costs.token_s() >= self._least_s:
            self._set_due(True)

    def note_encoded(self, cells: int, seconds: float) -> None:
        """Notes the encoding of an image's cells, which a stored state saves too."""
        self._image_cell_s = seconds / cells
        self._unsaved_s += seconds

    def advance(self) -> None:
        """Goes on with a pass that is due. It copies one state at most, and doesn't wait for the disk."""
        if not self._disk.is_writing:
            self._pass = self._pass or self._run_pass()
            next(self._pass, None)

    def finish(self) -> None:
        """Returns when all that is worth it has been written."""
        if self.is_due:
            for _ in self._run_pass():
                pass
        self._pass = None

    def flush(self) -> None:
        """Deletes what has been written."""
        self._disk.clear()
        self._end_pass(unsaved_s=0)

    def _set_due(self, is_due: bool) -> None:
        if is_due != self.is_due:
            self.is_due = is_due
            self._announce(is_due)

    def _end_pass(self, unsaved_s: float) -> None:
        self._pass = None
        self._computed_cells = 0
        self._unsaved_s = unsaved_s
        self._set_due(False)

    def _run_pass(self) -> Iterator[None]:
        """Yields after it starts each write. The latest conversation comes first, in case time runs out."""
        self._disk.refresh()
        slots: list[_Cached] = [slot for slot in self._cache.pool.slots if slot.keys]
        cached = [each for each in slots + self._cache.host.entries if not each.is_private]
        unsaved_s = 0.0
        for conversation in sorted(_conversations(cached), key=lambda each: -each.last_used):
            stored = self._longest_stored(conversation.keys)
            is_new = self._pays(conversation, len(conversation.keys) - stored, partial=False)
            if is_new:
                yield from self._write(conversation, partial=False)
                self._delete_outdated(conversation.keys)
            else:
                unsaved_s = max(unsaved_s, self._compute_s(conversation.keys[stored:]))
            if self._needs_checkpoints:
                yield from self._write_checkpoints(conversation, cached, is_new)
        self._end_pass(min(unsaved_s, self._least_s / 2))

    def _write_checkpoints(self, conversation: _Cached, cached: list[_Cached], is_new: bool) -> Iterator[None]:
        """Writes the states from which a prompt can go on that parts from the conversation before its end."""
        own = [each for each in cached if _starts_with(conversation.keys, each.keys) and each is not conversation]
        prompt_end = max((len(each.keys) for each in own if each.kind is not SlotKind.SPARE), default=0)
        for checkpoint in sorted(own, key=lambda each: len(each.keys)):
            length = len(checkpoint.keys)
            earlier = [len(each.keys) for each in self._disk.entries if _starts_with(checkpoint.keys, each.keys)]
            gained = length - max(earlier, default=0)
            partial = checkpoint.is_partial if isinstance(checkpoint, HostEntry) else self._runner.has_partial_states
            if not gained or length > prompt_end or (partial and self._longest_stored(checkpoint.keys) < length):
                continue
            if (is_new and (partial or length == prompt_end)) or self._pays(checkpoint, gained, partial):
                yield from self._write(checkpoint, partial)

    def _longest_stored(self, keys: Keys) -> int:
        """Returns how many of these cells a whole state on disk has, and counts that one as used."""
        common = {each.path: common_prefix(each.keys, keys) for each in self._disk.entries if not each.is_partial}
        if not any(common.values()):
            return 0
        path = max(common, key=common.__getitem__)
        prefix_files.touch(path)
        return common[path]

    def _pays(self, cached: _Cached, cells: int, partial: bool) -> bool:
        """Tells whether a state is worth storing, if it would save computing that many of its last cells."""
        compute_s = self._compute_s(cached.keys[len(cached.keys) - cells :])
        if not cells or compute_s < self._least_s:
            return False
        size_bytes = self._size_bytes(cached, partial)
        ranges = self._cache.pool.ranges_of(cached) if isinstance(cached, Slot) and not partial else 0
        write_s = self._costs.copy_s(size_bytes, ranges) + disk_s(size_bytes)
        return not self._least_s or 2 * write_s <= compute_s  # the other half is for reading

    def _compute_s(self, keys: Keys) -> float:
        return len(keys) * self._costs.token_s() + count_image_cells(keys) * self._image_cell_s

    def _size_bytes(self, cached: _Cached, partial: bool) -> int:
        if isinstance(cached, HostEntry):
            return cached.size_bytes
        return self._runner.state_bytes(cached.sequence, partial=partial)

    def _write(self, cached: _Cached, partial: bool) -> Iterator[None]:
        size_bytes = self._size_bytes(cached, partial)
        if size_bytes > self._disk.most_bytes:
            return
        if isinstance(cached, HostEntry):
            self._disk.write(cached.keys, cached.state)
        elif fits_in_ram(size_bytes):
            self._disk.write(cached.keys, self._runner.save(cached.sequence, len(cached.keys), partial=partial))
        yield
        self._disk.refresh()

    def _delete_outdated(self, keys: Keys) -> None:
        """Deletes the earlier turns of a conversation that has been written, and the checkpoints that lack cells."""
        wholes = [entry for entry in self._disk.entries if not entry.is_partial]
        if not any(entry.keys == keys for entry in wholes):  # the write has failed
            return
        for entry in wholes:
            if entry.keys != keys and self._is_earlier_turn(entry, keys):
                self._disk.delete(entry)
        wholes = [entry for entry in self._disk.entries if not entry.is_partial]
        for entry in self._disk.entries:
            if not any(_starts_with(whole.keys, entry.keys) for whole in wholes):
                self._disk.delete(entry)

    def _is_earlier_turn(self, entry: DiskEntry, keys: Keys) -> bool:
        """Tells whether a whole state has too little that these cells lack. Its reply may have come back changed."""
        if self._needs_checkpoints and not self._runner.has_partial_states:  # it may be a checkpoint
            return False
        return self._compute_s(entry.keys[common_prefix(entry.keys, keys) :]) <= self._least_s


def _conversations(cached: list[_Cached]) -> list[_Cached]:
    """Returns the whole states that no other starts with."""
    found: list[_Cached] = []
    wholes = [each for each in cached if not (isinstance(each, HostEntry) and each.is_partial)]
    for each in sorted(wholes, key=lambda each: -len(each.keys)):
        if not any(_starts_with(longer.keys, each.keys) for longer in found):
            found.append(each)
    return found


def _starts_with(keys: Keys, prefix: Keys) -> bool:
    return common_prefix(keys, prefix) == len(prefix)
