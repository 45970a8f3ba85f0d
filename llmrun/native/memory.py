"""Frees a context's KV pool and compute buffers, makes them again, and saves and restores the pool's content."""

import ctypes
import mmap
import os
from collections.abc import Callable, Mapping
from typing import IO

from llmrun.errors import ModelError, OutOfMemoryError
from llmrun.native.context import Context
from llmrun.native.copy_time import CopyTime
from llmrun.native.devices import free_bytes
from llmrun.native.library import llama
from llmrun.system.ram import return_freed_memory
from llmrun.types.devices import Device
from llmrun.types.plans import DevicePlan

_DISK_BYTES_PER_S = 500e6


class CacheMemory:
    """The engine's real `DeviceCache`. A drafter's memory comes and goes too, and is saved if `saves_drafter`."""

    def __init__(
        self, context: Context, holders: Mapping[Device, DevicePlan], draft: Context | None, saves_drafter: bool = False
    ) -> None:
        self._holders = holders  # the devices in use, each with what it holds
        self.copy_time = CopyTime(context, holders)
        self._all_contexts = [context, draft] if draft else [context]
        self._saved_contexts = self._all_contexts if saves_drafter else [context]

    def release(self) -> None:
        """Closes the contexts, and returns once every device has its memory back."""
        for context in reversed(self._all_contexts):  # a head's may point into its model's
            if context.pointer:
                context.close()
        for device in self._holders:  # a worker frees buffers in its own time, but before it answers this
            free_bytes(device)
        return_freed_memory()

    def take(self) -> None:
        """Opens the contexts again. If a device has no room, all stay closed and it raises ModelError."""
        try:
            for context in self._all_contexts:
                context.open()
        except OutOfMemoryError as error:
            self.release()
            raise ModelError(
                f"{error.device} no longer has room for the cache that was emptied. Free some of its memory and try "
                "again, or reload the model to place it anew."
            ) from None

    def content_bytes(self) -> int:
        """Returns the size of the file that `save` would write."""
        return sum(llama.llama_state_get_size(context.pointer) for context in self._saved_contexts)

    def saving_s(self, size_bytes: int, ranges: int) -> float:
        """Estimates how long `save` would take, for cells that lie in that many ranges."""
        return size_bytes / _DISK_BYTES_PER_S + self.copy_time.seconds(size_bytes, ranges)

    def save(self, file: IO[bytes]) -> bool:
        """Writes the pool into an empty file, and tells whether that worked. Shared cells are written once."""
        size_bytes = self.content_bytes()
        file.truncate(size_bytes)
        if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS
            os.posix_fallocate(file.fileno(), 0, size_bytes)
        return self._through_mapping(file, llama.llama_state_get_data)

    def restore(self, file: IO[bytes]) -> bool:
        """Reads what `save` wrote into the pool, and tells whether that worked."""
        return self._through_mapping(file, llama.llama_state_set_data)

    def _through_mapping(self, file: IO[bytes], copy: Callable[..., int]) -> bool:
        try:
            mapping = mmap.mmap(file.fileno(), 0)
        except OSError:
            return False
        with mapping:
            copied = 0
            for context in self._saved_contexts:
                data = ctypes.c_uint8.from_buffer(mapping, copied)
                own_bytes = copy(context.pointer, ctypes.byref(data), len(mapping) - copied)
                del data  # a mapping can't be closed while ctypes points into it
                if not own_bytes:
                    return False
                copied += own_bytes
            return copied == len(mapping)
