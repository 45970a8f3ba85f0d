"""A worker's pieces of weights on disk, each named by its SHA-256. Whatever goes wrong here costs only a transfer."""

import collections
import contextlib
import hashlib
import os
import shutil
import threading
import time
from pathlib import Path

from llmrun.cluster.wire.frames import PIECE_BYTES
from llmrun.config.units import GIB

_FORMAT_FOLDER = "v1"
_BLOCK_BYTES = 4096
_SPARED_DISK_BYTES = GIB


class WeightCache:
    """For one process, and any of its threads."""

    def __init__(self, folder: Path, bound_bytes: int) -> None:
        self._folder, self._bound_bytes = folder / _FORMAT_FOLDER, bound_bytes
        self._lock = threading.Lock()
        self._entries = collections.OrderedDict[str, tuple[int, float]]()  # size and last use, the oldest first
        self.used_bytes = 0
        with contextlib.suppress(OSError):
            for path, stat in sorted(((each, each.stat()) for each in self._folder.iterdir()), key=_age):
                self._note(path.name, stat.st_size, used_at=0)
                if path.suffix:  # a write that was cut short
                    self._drop(path.name)
            self._make_room(0, self.now())

    now = staticmethod(time.monotonic)

    def get(self, digest: bytes) -> bytes | None:
        if (name := digest.hex()) not in self._entries:
            return None
        data = None
        with contextlib.suppress(OSError), (self._folder / name).open("rb") as file:
            data = file.read(PIECE_BYTES)
            os.utime(self._folder / name)
        is_sound = data and hashlib.sha256(data).digest() == digest
        with self._lock:
            if not is_sound:
                self._drop(name)
            elif name in self._entries:
                self._note(name, len(data or b""), self.now())
        return data if is_sound else None

    def put(self, data: bytes, spare_since: float) -> None:
        """Nothing used since then makes way, or a model larger than the cache would push out all of itself."""
        name = hashlib.sha256(data).hexdigest()
        unfinished = self._folder / f"{name}.tmp"
        with self._lock, contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if name not in self._entries and self._make_room(_on_disk(len(data)), spare_since):
                try:
                    unfinished.write_bytes(data)
                    unfinished.replace(self._folder / name)
                finally:
                    unfinished.unlink(missing_ok=True)
                self._note(name, len(data), self.now())

    def _make_room(self, size_bytes: int, spare_since: float) -> bool:
        bound = min(self._bound_bytes, self.used_bytes + shutil.disk_usage(self._folder).free - _SPARED_DISK_BYTES)
        while self.used_bytes + size_bytes > bound:
            oldest = next(iter(self._entries), None)
            if oldest is None or self._entries[oldest][1] >= spare_since:
                return False
            self._drop(oldest)
        return True

    def _note(self, name: str, size_bytes: int, used_at: float) -> None:
        self.used_bytes += _on_disk(size_bytes) - self._entries.pop(name, (0, 0))[0]
        self._entries[name] = _on_disk(size_bytes), used_at

    def _drop(self, name: str) -> None:
        self.used_bytes -= self._entries.pop(name, (0, 0))[0]
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()


def _age(entry: tuple[Path, os.stat_result]) -> float:
    return entry[1].st_mtime


def _on_disk(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES
