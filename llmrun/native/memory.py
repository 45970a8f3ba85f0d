"""Frees a context's KV pool and compute buffers, makes them again, and saves and restores the pool's content."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable, Mapping
from typing import IO

from llmrun.errors import ModelError, OutOfMemoryError
from llmrun.native.bench import time_transfers
from llmrun.native.context import Context
from llmrun.native.devices import free_bytes
from llmrun.native.library import llama
from llmrun.types.devices import Device
from llmrun.types.plans import DevicePlan

_DISK_BYTES_PER_S = 500e6
_PROBE_BYTES = 2**19  # a worker's allocator keeps several times as much afterwards


class CacheMemory:
    """The engine's real `DeviceCache`. A draft model's memory comes and goes too, but its content is not saved."""

    def __init__(self, context: Context, holders: Mapping[Device, DevicePlan], draft: Context | None) -> None:
        self._context = context
        self._holders = holders  # the devices in use, each with what it holds
        self._all_contexts = [context, draft] if draft else [context]

    def release(self) -> None:
        """Closes the contexts, and returns once every device has its memory back."""
        for context in self._all_contexts:
            if context.pointer:
                context.close()
        for device in self._holders:  # a worker frees buffers in its own time, but before it answers this
            free_bytes(device)
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # glibc's alone
            trim(0)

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
        return int(llama.llama_state_get_size(self._context.pointer))

    def saving_s(self, size_bytes: int, ranges: int) -> float:
        """Estimates how long `save` would take, for cells that lie in that many ranges.

        Afterwards the context may be saved, but must not be run: timing a link frees a buffer, which makes a worker
        forget the graphs that the context counts on.
        """
        seconds = size_bytes / _DISK_BYTES_PER_S
        kv_bytes = sum(held.kv_bytes for held in self._holders.values())
        for device, held in self._holders.items():
            if device.kind == "cpu" or not held.kv_bytes:
                continue
            try:
                round_trip_s, _, down_bytes_per_s = time_transfers(device, _PROBE_BYTES)
            except OutOfMemoryError:
                return math.inf
            # Each block's keys and values are read range by range. Without flash attention the values are stored
            # transposed, and each of their rows is read by itself.
            reads = 2 * held.blocks
            if self._context.params.flash_attention == "off":
                reads += held.kv_bytes // self._context.cells // 4
            device_bytes = size_bytes * held.kv_bytes / kv_bytes
            seconds += reads * ranges * round_trip_s + device_bytes / down_bytes_per_s
        return seconds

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
            data = ctypes.c_uint8.from_buffer(mapping)
            copied = copy(self._context.pointer, ctypes.byref(data), len(mapping))
            del data  # a mapping can't be closed while ctypes points into it
            return copied == len(mapping)
