"""This module keeps pieces of weights on a worker's disk, so that a second load need not send them again.

Each piece is a file that is named by its SHA-256, and is checked whenever it is read. So a damaged file or a full disk
costs only a transfer.
"""

import collections
import contextlib
import hashlib
import os
import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple

from llmrun.config.units import GIB
from llmrun.rpc.frames import PIECE_BYTES

_FORMAT_FOLDER = "v1"
_BLOCK_BYTES = 4096
_SPARED_DISK_BYTES = GIB  # The cache leaves this much of the disk free.


class _Entry(NamedTuple):
    disk_bytes: int
    used_at: float


class WeightCache:
    """Owns a folder of pieces, and keeps it within its bound by evicting the least recently used.

    One process uses the folder, from any of its threads. No method raises for a fault of the disk.
    """

    def __init__(self, folder: Path, bound_bytes: int) -> None:
        self._folder = folder / _FORMAT_FOLDER
        self._bound_bytes = bound_bytes
        self._lock = threading.Lock()
        self._entries = collections.OrderedDict[str, _Entry]()  # by file name, the least recently used first
        self.used_bytes = 0
        with contextlib.suppress(OSError):
            self._scan()
            self._make_room(0, self.now())

    @staticmethod
    def now() -> float:
        """Returns the time on the clock that `put` compares `spare_since` with."""
        return time.monotonic()

    def get(self, digest: bytes) -> bytes | None:
        """Returns the piece with that SHA-256, or None if it is missing or damaged."""
        name = digest.hex()
        if name not in self._entries:
            return None
        data = b""
        with contextlib.suppress(OSError), (self._folder / name).open("rb") as file:
            data = file.read(PIECE_BYTES)
            os.utime(self._folder / name)  # The order of use then outlasts a restart.
        is_intact = bool(data) and hashlib.sha256(data).digest() == digest
        with self._lock:
            if not is_intact:
                self._evict(name)
                return None
            if name in self._entries:  # Another thread may have evicted it meanwhile.
                self._mark_used(name, len(data), self.now())
        return data

    def put(self, data: bytes, spare_since: float) -> None:
        """Stores a piece, if there is room without evicting any that was used since `spare_since`.

        A load passes the time of its start. Otherwise a model that is larger than the cache would evict each of its
        own pieces before the next load came to it.
        """
        name = hashlib.sha256(data).hexdigest()
        unfinished = self._folder / f"{name}.tmp"
        with self._lock, contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if name in self._entries or not self._make_room(_disk_bytes(len(data)), spare_since):
                return
            try:
                unfinished.write_bytes(data)
                unfinished.replace(self._folder / name)
            finally:
                unfinished.unlink(missing_ok=True)
            self._mark_used(name, len(data), self.now())

    def clear(self) -> None:
        """Deletes every piece. Loaded models don't need them."""
        with self._lock:
            for name in list(self._entries):
                self._evict(name)

    def _scan(self) -> None:
        """Lists the pieces that earlier runs have left."""
        stats = {path: path.stat() for path in self._folder.iterdir()}
        for path in sorted(stats, key=lambda path: stats[path].st_mtime):
            self._mark_used(path.name, stats[path].st_size, used_at=0)
            if path.suffix:  # Its write was cut short.
                self._evict(path.name)

    def _make_room(self, size_bytes: int, spare_since: float) -> bool:
        """Evicts pieces that were last used before `spare_since` until that many bytes fit. Returns whether they do."""
        disk_limit_bytes = self.used_bytes + shutil.disk_usage(self._folder).free - _SPARED_DISK_BYTES
        limit_bytes = min(self._bound_bytes, disk_limit_bytes)
        while self.used_bytes + size_bytes > limit_bytes:
            oldest = next(iter(self._entries), None)
            if oldest is None or self._entries[oldest].used_at >= spare_since:
                return False
            self._evict(oldest)
        return True

    def _mark_used(self, name: str, size_bytes: int, used_at: float) -> None:
        self._forget(name)
        entry = _Entry(_disk_bytes(size_bytes), used_at)
        self._entries[name] = entry
        self.used_bytes += entry.disk_bytes

    def _evict(self, name: str) -> None:
        self._forget(name)
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()

    def _forget(self, name: str) -> None:
        if entry := self._entries.pop(name, None):
            self.used_bytes -= entry.disk_bytes


def _disk_bytes(size_bytes: int) -> int:
    """Returns the size rounded up to whole blocks."""
    blocks = (size_bytes + _BLOCK_BYTES - 1) // _BLOCK_BYTES
    return blocks * _BLOCK_BYTES
