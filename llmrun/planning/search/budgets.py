"""Works out how much of each device llmrun may use, and which devices share a memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmrun.config.units import MIB
from llmrun.errors import ArgumentError
from llmrun.planning.search.topology import Node
from llmrun.types.devices import CPU, Device, find
from llmrun.types.plans import DevicePlan

THIS_MACHINE = "this machine"
HOST_POOL = "this machine's RAM"
# A worker caches up to 1024 graphs in its RAM, with room for two ggml_tensors per node and one per weight.
_CACHED_BYTES_PER_NODE = 1024 * 930
_UNSEEN_SHARE = 0.25  # of a worker's RAM that is taken to be in use, where ggml reports all of it as free

# The margin is for what no dry load shows: the process itself, a GPU's kernels and scratch pools, and other programs.
_MARGIN_BYTES = 384 * MIB
_MARGIN_SHARE = 0.03


def caps_by_name(memory: Sequence[tuple[str, int]], devices: Sequence[Device]) -> dict[str, int]:
    """Returns the user's caps under the devices' own names. Raises ArgumentError for an unknown or repeated device."""
    caps: dict[str, int] = {}
    for name, cap_bytes in memory:
        device = find(name, devices)
        if device.name in caps:
            raise ArgumentError(f"memory caps {device.name} twice. Give it one cap.")
        caps[device.name] = cap_bytes
    return caps


def with_more_free(devices: Sequence[Device], more_bytes: Mapping[str, int]) -> list[Device]:
    """Returns the devices as they would be with this much more memory free, or less where it is negative."""
    change = {}
    for device in devices:
        is_plain_worker = device.worker and not device.is_paired  # its figures are from when it was empty
        change[device.name] = 0 if is_plain_worker else more_bytes.get(device.name, 0)
    change[CPU] = sum(change[each.name] for each in devices if each.is_unified)  # unified memory is RAM too
    return [
        replace(
            each,
            free_bytes=max(0, each.free_bytes + change[each.name]),
            cap_bytes=max(0, each.cap_bytes + change[each.name]),
        )
        for each in devices
    ]


def node_for(device: Device, devices: Sequence[Device], machine: str, cap_bytes: float = math.inf) -> Node:
    """Returns the device's node, not yet timed. Devices that are on one machine must be given the same `machine`."""
    free_bytes, memory_pool = _free_memory(device, devices, machine)
    if memory_pool == HOST_POOL and not device.is_processor:  # the system lets a GPU have only a part of the RAM
        cap_bytes = min(cap_bytes, _less_margin(device.free_bytes))
    return Node(
        device.name,
        _less_margin(free_bytes),
        cap_bytes,
        remote=device.worker is not None,
        bytes_per_graph_node=_CACHED_BYTES_PER_NODE if device.worker and device.is_processor else 0,
        memory_pool=memory_pool,
        # Beside any other kind of GPU, the CPU repacks its weights, and ggml then can't offload them.
        takes_op_offload=device.kind == "gpu" and memory_pool != HOST_POOL,
        is_cpu=device.is_processor,
    )


def with_budgets(
    devices: Sequence[DevicePlan], nodes: Mapping[str, Node], graph_nodes_per_block: float
) -> tuple[DevicePlan, ...]:
    """Returns the devices with their budgets, which allow for cached graphs and for others on the same memory."""

    def graph_cache_bytes(device: DevicePlan) -> float:
        return device.blocks * graph_nodes_per_block * nodes[device.name].bytes_per_graph_node

    def budget_bytes(device: DevicePlan) -> int:
        node = nodes[device.name]
        taken_bytes = graph_cache_bytes(device)
        for other in devices:
            if other is not device and node.memory_pool and nodes[other.name].memory_pool == node.memory_pool:
                taken_bytes += other.used_bytes + graph_cache_bytes(other)
        return int(max(0, min(node.cap_bytes, node.room_bytes - taken_bytes)))

    return tuple(replace(device, budget_bytes=budget_bytes(device)) for device in devices)


def over_budget(devices: Sequence[DevicePlan]) -> list[DevicePlan]:
    """Returns those that would hold more than their budgets."""
    return [each for each in devices if each.used_bytes > each.budget_bytes]


def _free_memory(device: Device, devices: Sequence[Device], machine: str) -> tuple[float, str | None]:
    """Returns the device's free bytes, and the name of its memory pool if others may share it."""
    if device.worker and machine == THIS_MACHINE:
        device = _local_device_behind(device, devices) or device
    if device.is_unified:
        return find(CPU, devices).free_bytes, HOST_POOL
    if not device.worker:
        return device.free_bytes, device.name
    if not device.is_processor:  # RPC doesn't show whether two workers offer the same GPU
        return device.free_bytes, None
    free_bytes: float = device.free_bytes
    if device.free_bytes == device.total_bytes and not device.is_paired:
        free_bytes *= 1 - _UNSEEN_SHARE
    return free_bytes, f"{machine} {device.total_bytes}"


def _local_device_behind(remote: Device, devices: Sequence[Device]) -> Device | None:
    """Returns the device that a worker on this machine offers, if only one is of its kind and size."""
    alike = [
        each
        for each in devices
        if not each.worker and each.is_processor == remote.is_processor and each.total_bytes == remote.total_bytes
    ]
    return alike[0] if len(alike) == 1 else None


def _less_margin(free_bytes: float) -> float:
    margin_bytes = _MARGIN_BYTES + _MARGIN_SHARE * free_bytes
    return free_bytes - min(margin_bytes, free_bytes / 3)  # a small device keeps two thirds
