"""Works out what a GPU that shares the RAM can really take, which no ggml backend reports.

| Backend | Reports as free |
|---|---|
| Metal | The recommended working set, whatever other processes hold |
| Vulkan, on an integrated GPU | All heaps together: its carve-out, and the RAM that the driver may map, free or not |
| ROCm and SYCL, on an integrated GPU | The driver's figure, which is the carve-out, the RAM that it may map, or both |
| CUDA, on an integrated GPU | Linux's available RAM, with mapped files and without regard to cgroups |

A carve-out is memory that the firmware sets aside for an integrated GPU. The system doesn't count it as RAM.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from llmrun.config.units import GIB
from llmrun.system.ram import Ram
from llmrun.types.devices import Device

# An allowance for what macOS wires for itself. That comes out of the RAM that Metal's working set leaves to the system.
_SYSTEM_WIRED_BYTES = 1.5 * GIB
_SYSTEM_WIRED_SHARE = 0.03  # of the RAM
# Beside a full working set, macOS can still make this much room for the embeddings and the host's buffers.
_MAC_HOST_BYTES = 2 * GIB
# A driver may be told to map a little more than all the RAM. A GPU that is larger by this factor has memory of its own.
_LARGER_THAN_RAM = 1.25
_SAME_SIZE = 0.05  # a driver keeps a part of each heap to itself


def with_system_figures(devices: Sequence[Device], ram: Ram) -> list[Device]:
    """Returns the devices with ggml's figures for the local ones corrected by the operating system's."""

    def corrected(device: Device) -> Device:
        if device.kind == "cpu":  # ggml calls all of the RAM free
            return replace(device, free_bytes=ram.free_bytes)
        if device.kind == "igpu":
            return replace(device, carve_out_bytes=_carve_out_bytes(device, ram))
        if device.is_apple_gpu:
            system_bytes = int(_SYSTEM_WIRED_BYTES + _SYSTEM_WIRED_SHARE * ram.total_bytes)
            others_bytes = max(0, ram.wired_bytes - system_bytes)
            return replace(device, free_bytes=max(0, device.free_bytes - others_bytes))
        return device

    return [corrected(each) for each in devices]


def shared_free_bytes(devices: Sequence[Device], cpu: Device) -> int:
    """Returns the free RAM that the CPU and the unified GPUs among these devices can all draw on."""
    if any(each.is_apple_gpu and each.free_bytes for each in devices):
        return max(cpu.free_bytes, _MAC_HOST_BYTES)
    return cpu.free_bytes


def own_free_bytes(device: Device, cpu: Device) -> int:
    """Returns what a unified device can take before it draws on the free RAM. For the CPU that is nothing."""
    if device.is_apple_gpu:  # macOS compresses other programs to make room for what Metal wires
        return max(0, device.free_bytes + _MAC_HOST_BYTES - shared_free_bytes([device], cpu))
    return free_carve_out_bytes(device, cpu)


def free_carve_out_bytes(device: Device, cpu: Device) -> int:
    """Returns the part of a device's free memory that is in a carve-out, which drivers fill first."""
    if device.kind != "igpu":
        return 0
    carve_out_bytes = device.carve_out_bytes
    if carve_out_bytes is None:
        carve_out_bytes = device.total_bytes if device.total_bytes > _LARGER_THAN_RAM * cpu.total_bytes else 0
    used_bytes = max(0, device.total_bytes - device.free_bytes)
    return min(device.free_bytes, max(0, carve_out_bytes - used_bytes))


def with_ram_divided(devices: Sequence[Device], cpu: Device) -> list[Device]:
    """Returns a worker's devices with free bytes that a client can take all at once. GPUs get the RAM first."""
    left_bytes = shared_free_bytes(devices, cpu)
    free_bytes = {}
    for device in sorted(devices, key=lambda each: each.is_processor):
        if device.is_unified:
            own_bytes = own_free_bytes(device, cpu)
            free_bytes[device.name] = min(device.free_bytes, own_bytes + left_bytes)
            left_bytes -= max(0, free_bytes[device.name] - own_bytes)
    return [replace(each, free_bytes=free_bytes.get(each.name, each.free_bytes)) for each in devices]


def _carve_out_bytes(device: Device, ram: Ram) -> int | None:
    """Returns the size of an integrated GPU's carve-out, or None if the system doesn't tell.

    ggml names no card, so the one is taken whose sizes add up to the device's.
    """

    def is_total(size_bytes: int) -> bool:
        return math.isclose(size_bytes, device.total_bytes, rel_tol=_SAME_SIZE)

    for card in ram.amd_cards:
        if is_total(card.vram_bytes + card.gtt_bytes) or is_total(card.vram_bytes):
            return card.vram_bytes
    if any(is_total(card.gtt_bytes) for card in ram.amd_cards):  # ROCm then allocates only from the RAM
        return 0
    return ram.reserved_bytes
