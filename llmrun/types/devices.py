"""Devices as plain values, and their names."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llmrun.errors import ArgumentError, did_you_mean
from llmrun.types.workers import Worker

CPU = "CPU"


@dataclass(frozen=True)
class Device:
    name: str
    kind: str  # "cpu", "gpu", "igpu" or "remote"
    description: str
    free_bytes: int
    total_bytes: int
    worker: Worker | None = None
    index: int = 0  # among its worker's devices
    aliases: tuple[str, ...] = ()
    default: bool = True  # takes layers when the user names no devices
    cap_bytes: float = math.inf  # what its owner lends of it

    @property
    def is_processor(self) -> bool:
        """A CPU, here or on a worker."""
        return self.index in self.worker.cpus if self.worker else self.kind == "cpu"

    @property
    def is_unified(self) -> bool:
        """One of this machine's, whose memory is its RAM."""
        return not self.worker and (self.kind in ("cpu", "igpu") or self.name.startswith("MTL"))

    @property
    def is_paired(self) -> bool:
        return bool(self.worker and self.worker.paired)


def remote_devices(workers: Iterable[Worker]) -> list[Device]:
    devices: list[Device] = []
    for worker in workers:
        for index, (free, total) in enumerate(worker.memory_bytes):
            indexed = f"{worker.name}/{index}"
            name = worker.name if len(worker.memory_bytes) == 1 else indexed
            # llama.cpp's names for the device and, in -ot, for its buffer type.
            aliases = (indexed, f"RPC{len(devices)}", f"RPC{index}[{worker.name}]")
            device = Device(name, "remote", "plain RPC worker", free, total, worker, index, aliases)
            if paired := worker.paired:
                description, cap_bytes = paired.descriptions[index], paired.lendable_bytes[index]
                device = replace(device, description=description, aliases=(indexed,), cap_bytes=cap_bytes)
            devices.append(device)
    return devices


def find(name: str, devices: Sequence[Device]) -> Device:
    for device in devices:
        if name.casefold() in (each.casefold() for each in (device.name, *device.aliases)):
            return device
    names = [device.name for device in devices]
    unlisted_worker = ":" in name and not any(each.startswith(name.partition("/")[0]) for each in names)
    hint = " A worker must be given to --rpc (with_rpc) too." if unlisted_worker else did_you_mean(name, names)
    raise ArgumentError(f"There is no device {name!r}.{hint} The devices are: {', '.join(names)}.")
