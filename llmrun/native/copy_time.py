"""Estimates how long it takes to copy cells of the KV pool between the devices and the host."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from llmrun.errors import OutOfMemoryError
from llmrun.native.bench import time_transfers
from llmrun.native.context import Context
from llmrun.native.library import llama
from llmrun.types.devices import Device
from llmrun.types.plans import DevicePlan

# This holds for a GPU's bus too, since most of the time goes to the host's fresh pages. Local backends copy all ranges
# in one go, so their number hardly matters.
_LOCAL_BYTES_PER_S = 2e9
_PROBE_BYTES = 2**18  # which stay on the worker


class _Rates(NamedTuple):
    byte_s: float
    range_s: float


class CopyTime:
    """Times the links to the workers when it is first asked, on the decode thread and with the context open."""

    def __init__(self, context: Context, holders: Mapping[Device, DevicePlan]) -> None:
        self._context = context
        self._holders = holders  # the devices in use, each with what it holds

    def seconds(self, size_bytes: int, ranges: int) -> float:
        """Returns the time for cells that lie in that many ranges of the pool."""
        return size_bytes * self._rates.byte_s + ranges * self._rates.range_s

    @functools.cached_property
    def _rates(self) -> _Rates:
        llama.llama_synchronize(self._context.pointer)
        kv_bytes = sum(held.kv_bytes for held in self._holders.values())
        byte_s = 1 / _LOCAL_BYTES_PER_S
        range_s = 0.0
        for device, held in self._holders.items():
            if not (device.worker and held.kv_bytes):
                continue
            try:
                # Freeing a buffer would make the worker forget the graphs that the context counts on.
                round_trip_s, _, down_bytes_per_s = time_transfers(device, _PROBE_BYTES, keep_buffer=True)
            except OutOfMemoryError:
                return _Rates(math.inf, math.inf)
            # Each block's keys and values are read range by range. Without flash attention the values are stored
            # transposed, and each of their rows is read by itself.
            reads = 2 * held.blocks
            if not self._context.kind.has_flash_attention:
                reads += held.kv_bytes // self._context.cells // 4
            range_s += reads * round_trip_s
            byte_s += held.kv_bytes / kv_bytes / down_bytes_per_s
        return _Rates(byte_s, range_s)
