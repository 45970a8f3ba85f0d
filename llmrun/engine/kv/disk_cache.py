"""Knows the states that one model has on disk, and reads and writes them. `disk_saver.py` decides which to write."""

import hashlib
import json
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llmrun.config.units import GIB
from llmrun.engine.kv.keys import Keys
from llmrun.engine.kv.slot import SlotKind
from llmrun.store import prefix_files
from llmrun.system.ram import free_ram_bytes
from llmrun.types.sequence_state import SequenceState

DEFAULT_BYTES = 10 * GIB

_DISK_BYTES_PER_S = 500e6  # a SATA SSD's


@dataclass(eq=False)
class DiskEntry:
    """One stored state, with the keys of its cells. The prefix cache takes it as it takes a `HostEntry`."""

    path: Path
    keys: Keys
    is_partial: bool
    size_bytes: int
    is_of_this_head: bool  # otherwise the present draft head, if there is one, goes on without these cells
    kind: SlotKind = SlotKind.BRANCH
    last_used: int = 0
    is_unusable: bool = False

    @property
    def read_s(self) -> float:
        return disk_s(self.size_bytes)

    def read(self) -> SequenceState | None:
        """Returns the state, or None if the file has gone, is damaged, or doesn't fit into RAM."""
        fits = fits_in_ram(self.size_bytes)
        members = prefix_files.read_members(self.path, "positions", "state", "head") if fits else None
        if not members:
            self.is_unusable = True
            return None
        prefix_files.touch(self.path)
        positions, data, head_data = members
        state = SequenceState(np.frombuffer(data, np.uint8), len(self.keys), self.is_partial, json.loads(positions))
        return state._replace(head_data=np.frombuffer(head_data, np.uint8)) if self.is_of_this_head else state


def disk_s(size_bytes: int) -> float:
    """Estimates how long it takes to read or to write that many bytes."""
    return size_bytes / _DISK_BYTES_PER_S


def fits_in_ram(size_bytes: int) -> bool:
    """Tells whether a state can pass through RAM, which it does whole, without crowding the model out."""
    return size_bytes <= free_ram_bytes() / 2


class DiskCache:
    """Lists the entries of one identity. Only the decode thread calls it, and another thread writes, one at a time.

    Other processes may add and delete entries at any time. It sees that at each `refresh`.
    """

    def __init__(self, model: Path, identity: str, head_identity: str, most_bytes: int) -> None:
        self._folder = prefix_files.folder_of(model)
        self._identity = identity
        self._head_identity = head_identity
        self.most_bytes = most_bytes
        self._entries: dict[Path, DiskEntry] = {}
        self._writer = ThreadPoolExecutor(1, "llmrun_disk")
        self._write: Future[None] | None = None
        self.refresh()

    @property
    def entries(self) -> list[DiskEntry]:
        return [entry for entry in self._entries.values() if not entry.is_unusable]

    @property
    def is_writing(self) -> bool:
        return bool(self._write and not self._write.done())

    def refresh(self) -> None:
        """Waits for the write in progress, and lists the folder again."""
        self._wait()
        paths = prefix_files.entries_in(self._folder, self._identity)
        known = {entry.path: entry for entry in self.entries}
        self._entries = {path: entry for path in paths if (entry := known.get(path) or self._read_entry(path))}

    def _wait(self) -> None:
        if self._write:
            self._write.result()

    def write(self, keys: Keys, state: SequenceState) -> None:
        """Starts to store a state. `refresh` will list it."""
        self._wait()
        facts = {"is_partial": state.is_partial, "size_bytes": state.size_bytes, "head": self._head_identity}
        about = json.dumps(facts).encode()
        members: dict[str, bytes | memoryview] = {
            "about": about,
            "keys": keys.tobytes(),
            "positions": json.dumps(state.positions and list(state.positions)).encode(),
            "state": state.data.data,
            "head": state.head_data.data,
        }
        name = hashlib.sha256(about + keys.tobytes()).hexdigest()[:24]
        path = prefix_files.path_of(self._folder, self._identity, name)
        self._write = self._writer.submit(prefix_files.write, path, members, self.most_bytes)

    def delete(self, entry: DiskEntry) -> None:
        prefix_files.delete(entry.path)
        del self._entries[entry.path]

    def clear(self) -> None:
        """Deletes all entries, one that is being written too."""
        self.refresh()
        for entry in self.entries:
            self.delete(entry)

    def _read_entry(self, path: Path) -> DiskEntry | None:
        members = prefix_files.read_members(path, "about", "keys")
        if not members:
            return None
        facts = json.loads(members[0])
        keys = array("q", members[1])
        return DiskEntry(path, keys, facts["is_partial"], facts["size_bytes"], facts["head"] == self._head_identity)
