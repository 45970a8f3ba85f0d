"""Describes local and remote devices as plain values, and finds one by any of its names."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from llmrun.errors import ArgumentError, did_you_mean
from llmrun.types.workers import Worker

CPU = "CPU"


@dataclass(frozen=True)
class Device:
    """A device that can hold layers, here or on a worker, with its memory at the time that it was listed."""

    name: str
    kind: str  # "cpu", "gpu", "igpu" or "remote"
    description: str
    free_bytes: int
    total_bytes: int
    worker: Worker | None = None
    index: int = 0  # among its worker's devices
    aliases: tuple[str, ...] = ()
    default: bool = True  # takes layers when the user names no devices
    cap_bytes: float = math.inf  # the most that a paired worker allows to be used
    carve_out_bytes: int | None = None  # of an integrated GPU's total, what is not RAM; None where that is unknown

    @property
    def is_processor(self) -> bool:
        """Returns whether it is a CPU, here or on a worker."""
        return self.index in self.worker.cpus if self.worker else self.kind == "cpu"

    @property
    def is_unified(self) -> bool:
        """Returns whether it is a local device whose memory is, at least in part, this machine's RAM."""
        return self.kind in ("cpu", "igpu") or self.is_apple_gpu

    @property
    def is_apple_gpu(self) -> bool:
        """Returns whether it is a local Metal device, other than an Intel Mac's card. ggml calls them all discrete."""
        return self.kind == "gpu" and self.name.startswith("MTL") and not self.description.startswith("AMD")

    @property
    def is_paired(self) -> bool:
        return bool(self.worker and self.worker.paired)


class DeviceList(NamedTuple):
    """What a child process says of this machine: its devices, and the commit of the llama.cpp that found them."""

    devices: list[Device]
    commit: str


def remote_devices(workers: Iterable[Worker]) -> list[Device]:
    """Returns the workers' devices in order. Each has its worker's name, with `/INDEX` if the worker has several."""
    devices: list[Device] = []
    for worker in workers:
        for index, (free_bytes, total_bytes) in enumerate(worker.memory_bytes):
            indexed_name = f"{worker.name}/{index}"
            name = worker.name if len(worker.memory_bytes) == 1 else indexed_name
            # The last two are llama.cpp's names for the device and, in -ot, for its buffer type.
            aliases = (indexed_name, f"RPC{len(devices)}", f"RPC{index}[{worker.name}]")
            device = Device(name, "remote", "plain RPC worker", free_bytes, total_bytes, worker, index, aliases)
            if worker.paired:
                device = replace(
                    device,
                    description=worker.paired.descriptions[index],
                    aliases=(indexed_name,),
                    cap_bytes=worker.paired.lendable_bytes[index],
                )
            devices.append(device)
    return devices


def find(name: str, devices: Sequence[Device]) -> Device:
    """Returns the device with this name or alias, in any letter case. Raises ArgumentError if there is none."""
    for device in devices:
        if name.casefold() in (each.casefold() for each in (device.name, *device.aliases)):
            return device
    names = [device.name for device in devices]
    unlisted_worker = ":" in name and not any(each.startswith(name.partition("/")[0]) for each in names)
    hint = " A worker must be given to --rpc (with_rpc) too." if unlisted_worker else did_you_mean(name, names)
    raise ArgumentError(f"There is no device {name!r}.{hint} The devices are: {', '.join(names)}.")
