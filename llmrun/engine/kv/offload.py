"""Frees the devices' cache memory and takes it again. It saves the cache to disk if that beats recomputing it.

llama.cpp can't shrink a context, so the memory is given back by freeing the context, and taken by making another.
"""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import IO, Protocol

from llmrun.config.units import GIB
from llmrun.engine.kv.keys import common_prefix
from llmrun.engine.kv.prefix_cache import PrefixCache
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.policy import SpeculationPolicy

MOST_BYTES = 8 * GIB
_MOST_OF_FREE_DISK = 0.25
# Waits that are too short for anyone to notice, and so needn't pay for themselves.
_UNNOTICED_SAVE_S = 0.05
_UNNOTICED_RESTORE_S = 1.0


class DeviceCache(Protocol):
    """The KV pool and the compute buffers on all devices. `native.memory.CacheMemory` is the real one."""

    def release(self) -> None: ...
    def take(self) -> None: ...
    def content_bytes(self) -> int: ...
    def saving_s(self, size_bytes: int, ranges: int) -> float: ...
    def save(self, file: IO[bytes]) -> bool: ...
    def restore(self, file: IO[bytes]) -> bool: ...


class KVOffload:
    """Owns the saved copy of the KV pool. The decode thread calls it between steps.

    While the memory is released, the prefix cache describes the saved copy, or its pool is empty if there is none.
    """

    def __init__(
        self,
        memory: DeviceCache,
        cache: PrefixCache,
        scheduler: Scheduler,
        speculation: SpeculationPolicy,
        folder: Path,
    ) -> None:
        self._memory = memory
        self._cache = cache
        self._scheduler = scheduler
        self._speculation = speculation
        self._folder = folder
        self.is_released = False
        self._file: IO[bytes] | None = None  # it has no name, so it goes with the process
        self._save_s = 0.0
        self._token_s = 0.0

    def release(self, token_s: float) -> None:
        """Frees the memory. `token_s` is what computing a token again would take."""
        if self.is_released:
            return
        self._token_s = token_s
        with contextlib.suppress(OSError):  # a full or read-only disk costs only the cache
            self._save_if_worthwhile()
        if not self._file:
            self._empty_pool()
        try:
            self._move_host_cache()
        except OSError:
            self._cache.host.entries.clear()
        self._speculation.flush()  # a draft model's cache is quick to compute again
        self._memory.release()
        self.is_released = True

    def take(self) -> None:
        """Takes the memory again if it was released. If there is no room, it raises and changes nothing."""
        if not self.is_released:
            return
        self._memory.take()
        self.is_released = False
        # Requests wait for the restore. It is at most as slow as saving was, which had a round trip for each piece too.
        is_worthwhile = self._save_s <= max(_UNNOTICED_RESTORE_S, self._token_s * self._reusable_cells())
        if self._file and is_worthwhile and self._memory.restore(self._file):
            self._cache.pool.note_compacted()
            self._close_file()
        else:
            self._empty_pool()

    def flush(self) -> None:
        """Forgets all that is cached, wherever it is. Open requests compute their tokens again."""
        self._empty_pool()
        self._cache.host.entries.clear()

    def _empty_pool(self) -> None:
        self._scheduler.retract()
        self._cache.clear()
        self._speculation.flush()
        self._close_file()

    def _disk_room_bytes(self) -> float:
        self._folder.mkdir(parents=True, exist_ok=True)
        return min(MOST_BYTES, _MOST_OF_FREE_DISK * shutil.disk_usage(self._folder).free)

    def _move_host_cache(self) -> None:
        """Gives the host cache's RAM back too. Its newest states go to what is left of the disk's room."""
        host = self._cache.host
        pool_bytes = os.fstat(self._file.fileno()).st_size if self._file else 0
        host.shrink(self._disk_room_bytes() - pool_bytes)
        if host.entries:
            with tempfile.TemporaryFile(dir=self._folder) as file:  # it lasts as long as a state is mapped from it
                host.move_to(file)

    def _save_if_worthwhile(self) -> None:
        """Saves the pool if an estimate says that this takes under half as long as computing it again."""
        pool = self._cache.pool
        most_bytes = self._disk_room_bytes()
        while (size_bytes := self._memory.content_bytes()) > most_bytes:
            used = pool.used
            self._cache.make_room(pool.capacity - int(used * most_bytes / size_bytes))
            if pool.used == used:  # the running requests alone are too large
                return
        limit_s = max(_UNNOTICED_SAVE_S, pool.used * self._token_s / 2)  # the other half is for restoring
        if not pool.used or self._memory.saving_s(size_bytes, pool.holes + 1) > limit_s:
            return
        with contextlib.ExitStack() as unless_saved:
            file = unless_saved.enter_context(tempfile.TemporaryFile(dir=self._folder))
            started = time.perf_counter()
            if self._memory.save(file):
                self._file = file
                self._save_s = time.perf_counter() - started
                unless_saved.pop_all()

    def _reusable_cells(self) -> int:
        """Counts the saved cells that the open requests would otherwise compute again."""
        cells = 0
        for request in self._scheduler.requests:
            if request.may_reuse:
                cells += max(common_prefix(slot.keys, request.keys) for slot in self._cache.pool.slots)
        return min(self._cache.pool.used, cells)

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
