"""Gives the devices' cache memory back and takes it again, with its content on disk meanwhile where that pays."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Protocol

from llmrun.config.units import GIB
from llmrun.engine.kv.prefix_cache import PrefixCache, common_prefix
from llmrun.engine.request import Request
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.policy import SpeculationPolicy

MOST_BYTES, _MOST_OF_FREE_DISK = 8 * GIB, 0.25
_UNNOTICED_SAVE_S, _UNNOTICED_RESTORE_S = 0.05, 1.0


class Memory(Protocol):
    """`native.memory.CacheMemory` is the real one."""

    def release(self) -> None: ...
    def take(self) -> None: ...
    def content_bytes(self) -> int: ...
    def saving_s(self, size_bytes: int, ranges: int) -> float: ...
    def save(self, file: IO[bytes]) -> bool: ...
    def restore(self, file: IO[bytes]) -> bool: ...


class KVOffload:
    def __init__(
        self,
        memory: Memory,
        cache: PrefixCache,
        scheduler: Scheduler[Request],
        speculation: SpeculationPolicy,
        folder: Path,
    ) -> None:
        self._memory, self._cache, self._scheduler, self._folder = memory, cache, scheduler, folder
        self._speculation = speculation
        self.is_released = False
        self._file: IO[bytes] | None = None  # it has no name, so it goes with the process
        self._save_s = self._token_s = 0.0

    def release(self, token_s: float) -> None:
        """`token_s` is what computing a token again would take."""
        if self.is_released:
            return
        self._token_s = token_s
        with contextlib.suppress(OSError):  # a full or read-only disk costs only the cache
            self._save()
        if not self._file:
            self.flush()
        self._speculation.flush()  # a draft model's cache is quick to compute again
        self._memory.release()
        self.is_released = True

    def take(self) -> None:
        """If there is no memory, it raises and changes nothing."""
        if not self.is_released:
            return
        self._memory.take()
        self.is_released = False
        # Requests wait for this. It is at most as slow as saving was, which had a round trip for each piece too.
        worthwhile = self._save_s <= max(_UNNOTICED_RESTORE_S, self._token_s * self._wanted_tokens())
        if self._file and worthwhile and self._memory.restore(self._file):
            self._cache.compacted()
            self._close_file()
        else:
            self.flush()

    def flush(self) -> None:
        """Forgets all that is cached, wherever it is. Open requests compute their tokens again."""
        self._scheduler.retract()
        self._cache.clear()
        self._speculation.flush()
        self._close_file()

    def _save(self) -> None:
        cache = self._cache
        self._folder.mkdir(parents=True, exist_ok=True)
        bound = min(MOST_BYTES, _MOST_OF_FREE_DISK * shutil.disk_usage(self._folder).free)
        while (size_bytes := self._memory.content_bytes()) > bound:
            used = cache.used
            cache.make_room(cache.capacity - int(used * bound / size_bytes))
            if cache.used == used:
                return
        limit_s = max(_UNNOTICED_SAVE_S, cache.used * self._token_s / 2)  # the other half is for restoring
        if not cache.used or self._memory.saving_s(size_bytes, cache.holes + 1) > limit_s:
            return
        with contextlib.ExitStack() as unless_saved:
            file, started = unless_saved.enter_context(tempfile.TemporaryFile(dir=self._folder)), time.perf_counter()
            if self._memory.save(file):
                self._file, self._save_s = file, time.perf_counter() - started
                unless_saved.pop_all()

    def _wanted_tokens(self) -> int:
        def longest(request: Request) -> Iterable[int]:
            return (common_prefix(slot.tokens, request.tokens) for slot in self._cache.slots)

        return min(self._cache.used, sum(max(longest(each)) for each in self._scheduler.requests if each.may_reuse))

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
