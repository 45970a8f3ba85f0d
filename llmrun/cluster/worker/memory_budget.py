"""This module tracks a paired worker's memory: what is really free, and what each session holds of its --memory.

Only the buffers that clients allocate are counted. ggml's own cache of graphs is outside the cap.
"""

import contextlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import psutil

from llmrun.cluster.worker.rpc_config import RpcConfig
from llmrun.planning.search.unified_memory import with_ram_divided, with_system_figures
from llmrun.system import child_process
from llmrun.system.ram import free_ram_bytes, measure_ram
from llmrun.toolchain import provision
from llmrun.types.devices import CPU, Device, DeviceList

_RESERVED = 0  # stands in place of a buffer's address until ggml has answered, since no buffer lies at 0


class Buffer(NamedTuple):
    """One of ggml's allocations, on the worker's device of that index."""

    device: int
    size_bytes: int


class OfferedDevice(NamedTuple):
    """A device with its free bytes brought up to date, and what the cap leaves for it."""

    device: Device
    lendable_bytes: int


@dataclass(eq=False)
class SessionMemory:
    """The buffers that one session holds. Any thread may read it, and only `MemoryBudget` changes the buffers."""

    pid: int = 0  # of the session's ggml process
    buffers: dict[int, Buffer] = field(default_factory=dict)  # by address

    def held_bytes(self, device: int | None = None) -> int:
        """Returns the bytes held on the device of that index, or on all devices."""
        buffers = list(self.buffers.values())  # Another thread may change the dictionary meanwhile.
        return sum(each.size_bytes for each in buffers if device is None or each.device == device)


class MemoryBudget:
    """Owns the list of a worker's devices, and keeps all sessions' buffers together within the cap.

    Any thread may call it. A session has one allocation under way at most, from `reserve` to `commit`.
    """

    def __init__(self, names: Sequence[str], threads: int, cap_bytes: float = math.inf) -> None:
        provision.ensure(rpc=True)
        self.devices, self.commit_of_build = _list_devices(RpcConfig(tuple(names), threads, with_ram=True))
        self.rpc_config = RpcConfig(tuple(each.name for each in self.devices), threads)
        self.cap_bytes = cap_bytes  # the owner may change it
        self._lock = threading.Lock()
        self._sessions: set[SessionMemory] = set()

    def describe(self, index: int) -> str:
        """Returns a device's description for people, with the number of threads if it is the CPU."""
        device = self.devices[index]
        if not device.is_processor:
            return device.description
        threads = self.rpc_config.threads
        unit = "threads" if threads > 1 else "thread"
        return f"{device.description}, {threads} {unit}"

    def measure(self, *, skip_gpus: bool) -> list[OfferedDevice]:
        """Returns each device's memory. Earlier devices have the first claim on what the cap leaves.

        Asking the GPUs starts a process. With `skip_gpus`, their figures are those of the last time.
        """
        has_gpu = not all(each.is_processor for each in self.devices)
        if has_gpu and not skip_gpus:
            # A process that stayed would hold GPU memory itself.
            self.devices = _list_devices(self.rpc_config).devices
        measured = []
        with self._lock:
            left_bytes = self._left_bytes()
            for device in self._with_real_free_bytes():
                lendable_bytes = int(min(left_bytes, device.total_bytes))
                measured.append(OfferedDevice(device, lendable_bytes))
                left_bytes -= min(left_bytes, device.free_bytes)
        return measured

    def reserve(self, memory: SessionMemory, index: int, size_bytes: int) -> bool:
        """Counts an allocation before ggml is asked for it. Returns False if it is to be refused.

        A GPU refuses too large a buffer by itself. The system would overcommit RAM, so that is checked here.
        """
        with self._lock:
            if index >= len(self.devices) or size_bytes > self._left_bytes():
                return False
            if self.devices[index].is_processor and size_bytes > self._free_ram_bytes(index):
                return False
            self._sessions.add(memory)
            memory.buffers[_RESERVED] = Buffer(index, size_bytes)
        return True

    def commit(self, memory: SessionMemory, address: int) -> None:
        """Files the reserved buffer under the address that ggml gave it, or drops it if that is 0, for a failure."""
        with self._lock:
            buffer = memory.buffers.pop(_RESERVED, None)
            if buffer and address:
                memory.buffers[address] = buffer

    def free(self, memory: SessionMemory, address: int) -> None:
        """Stops counting one buffer."""
        memory.buffers.pop(address, None)

    def release(self, memory: SessionMemory) -> None:
        """Stops counting all the buffers of a session that has ended."""
        with self._lock:
            self._sessions.discard(memory)
            memory.buffers.clear()

    def _left_bytes(self) -> float:
        return max(0, self.cap_bytes - sum(each.held_bytes() for each in self._sessions))

    def _with_real_free_bytes(self) -> list[Device]:
        ram = measure_ram()
        cpu = Device(CPU, "cpu", "", ram.free_bytes, ram.total_bytes)
        devices = []
        for index, device in enumerate(with_system_figures(self.devices, ram)):
            free_bytes = device.free_bytes
            if device.is_processor:
                free_bytes = self._free_ram_bytes(index)
            elif device.is_unified:  # Metal unwires an idle model, which then looks like free memory
                held_bytes = sum(each.held_bytes(index) for each in self._sessions)
                free_bytes = max(0, min(free_bytes, device.total_bytes - held_bytes))
            devices.append(replace(device, free_bytes=free_bytes))
        return with_ram_divided(devices, cpu)

    def _free_ram_bytes(self, index: int) -> int:
        """Returns the free RAM less the buffers' unwritten pages, which the system still calls free."""
        untouched_bytes = 0
        for memory in self._sessions:
            with contextlib.suppress(psutil.Error):
                resident_bytes = psutil.Process(memory.pid).memory_info().rss
                untouched_bytes += max(0, memory.held_bytes(index) - resident_bytes)
        return max(0, free_ram_bytes() - untouched_bytes)


def _list_devices(config: RpcConfig) -> DeviceList:
    found: DeviceList = child_process.call("llmrun.cluster.worker.rpc_server", "lists the devices", config)
    return found
