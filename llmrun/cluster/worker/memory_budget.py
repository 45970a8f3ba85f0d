"""A paired worker's memory: what is really free, and who holds what inside its cap."""

import contextlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import psutil

from llmrun.cluster.worker.rpc_config import RpcConfig
from llmrun.system import child_process
from llmrun.system.ram import free_ram_bytes
from llmrun.toolchain import provision
from llmrun.types.devices import Device


@dataclass(eq=False)
class SessionMemory:
    """One session's."""

    pid: int = 0
    buffers: dict[int, tuple[int, int]] = field(default_factory=dict)  # the device and size, by address

    def held_bytes(self, device: int | None = None) -> int:
        return sum(size for index, size in list(self.buffers.values()) if device in (None, index))


class MemoryBudget:
    def __init__(self, names: Sequence[str], threads: int, cap_bytes: float = math.inf) -> None:
        provision.ensure(rpc=True)
        self.devices = _survey(RpcConfig(tuple(names), threads, with_ram=True))
        self.offer = RpcConfig(tuple(each.name for each in self.devices), threads)
        self._cap_bytes, self._lock = cap_bytes, threading.Lock()
        self._loans: set[SessionMemory] = set()

    def describe(self, index: int) -> str:
        device, threads = self.devices[index], self.offer.threads
        return (
            f"{device.description}, {threads} thread{'s' * (threads > 1)}"
            if device.is_processor
            else device.description
        )

    def stock(self, briefly: bool = False) -> list[tuple[Device, int]]:
        """Each device with its free bytes, and its part of what the cap leaves. The first are served first."""
        if not briefly and not all(each.is_processor for each in self.devices):
            self.devices = _survey(self.offer)  # a process that stayed would hold a GPU's memory itself
        with self._lock:
            left, stock = self._left_bytes(), []
            for index, device in enumerate(self.devices):
                free = self._free_ram_bytes(index) if device.is_processor else device.free_bytes
                stock.append((replace(device, free_bytes=free), int(min(left, device.total_bytes))))
                left -= min(left, free)
        return stock

    def reserve(self, loan: SessionMemory, index: int, size_bytes: int) -> bool:
        """Under the address 0, until `settle`. A GPU refuses too much by itself, but RAM would be promised."""
        with self._lock:
            if index >= len(self.devices) or size_bytes > self._left_bytes():
                return False
            if self.devices[index].is_processor and size_bytes > self._free_ram_bytes(index):
                return False
            self._loans.add(loan)
            loan.buffers[0] = index, size_bytes
        return True

    def settle(self, loan: SessionMemory, address: int) -> None:
        """An allocation that failed has the address 0."""
        with self._lock:
            if (buffer := loan.buffers.pop(0, None)) and address:
                loan.buffers[address] = buffer

    def end(self, loan: SessionMemory) -> None:
        with self._lock:
            self._loans.discard(loan)
            loan.buffers.clear()

    def _left_bytes(self) -> float:
        return max(0, self._cap_bytes - sum(each.held_bytes() for each in self._loans))

    def _free_ram_bytes(self, index: int) -> int:
        """The system calls a buffer's pages free until they are first written."""
        untouched_bytes = 0
        for loan in self._loans:
            with contextlib.suppress(psutil.Error):
                untouched_bytes += max(0, loan.held_bytes(index) - psutil.Process(loan.pid).memory_info().rss)
        return max(0, free_ram_bytes() - untouched_bytes)


def _survey(offer: RpcConfig) -> list[Device]:
    return list(child_process.call("llmrun.cluster.worker.rpc_server", "lists the devices", offer))
