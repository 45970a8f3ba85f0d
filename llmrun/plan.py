"""Where a model sits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DevicePlan:
    name: str
    blocks: int
    output: bool
    weights_bytes: int
    kv_bytes: int
    compute_bytes: int
    budget_bytes: int  # what the device reported free before the load


@dataclass(frozen=True)
class Unused:
    name: str
    reason: str


@dataclass(frozen=True)
class Plan:
    context: int  # the KV pool, in tokens
    devices: tuple[DevicePlan, ...]
    unused: tuple[Unused, ...]

    def __str__(self) -> str:
        parts = [
            f"{device.name}: {device.blocks} blocks{' and the output layer' if device.output else ''}"
            for device in self.devices
            if device.blocks or device.output
        ]
        return f"{', '.join(parts)}; context {self.context}"
