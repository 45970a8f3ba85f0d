"""Works out how much of each device llmrun may use, and which devices share a memory."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from llmrun.config.units import GIB, MIB
from llmrun.errors import ArgumentError
from llmrun.planning.search.topology import Node
from llmrun.planning.search.unified_memory import free_carve_out_bytes, own_free_bytes, shared_free_bytes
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
_MOST_GPU_MARGIN_BYTES = GIB  # llama-server's own margin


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
    cpu = find(CPU, devices)
    changed = {}
    ram_change_bytes = 0
    for device in devices:
        is_plain_worker = device.worker and not device.is_paired  # its figures are from when it was empty
        change_bytes = 0 if is_plain_worker else more_bytes.get(device.name, 0)
        after = changed[device.name] = _with_change(device, change_bytes)
        if device.is_unified:  # its memory is RAM too, but for a carve-out
            carve_out_change_bytes = free_carve_out_bytes(after, cpu) - free_carve_out_bytes(device, cpu)
            ram_change_bytes += change_bytes - carve_out_change_bytes
    changed[CPU] = _with_change(cpu, ram_change_bytes)
    return list(changed.values())


def node_for(device: Device, devices: Sequence[Device], machine: str, cap_bytes: float = math.inf) -> Node:
    """Returns the device's node, not yet timed. Devices that are on one machine must be given the same `machine`."""
    behind = device
    if device.worker and machine == THIS_MACHINE:
        behind = _local_device_behind(device, devices) or device
    room_bytes, memory_pool = _room(behind, devices, machine)
    if memory_pool == HOST_POOL and not device.is_processor:  # the system lets a GPU have only a part of the RAM
        cap_bytes = min(cap_bytes, _less_margin(min(device.free_bytes, behind.free_bytes), device))
    return Node(
        device.name,
        room_bytes,
        cap_bytes,
        remote=device.worker is not None,
        bytes_per_graph_node=_CACHED_BYTES_PER_NODE if device.worker and device.is_processor else 0,
        memory_pool=memory_pool,
        # Beside any other kind of GPU, the CPU repacks its weights, and ggml then can't offload them.
        takes_op_offload=device.kind == "gpu" and memory_pool != HOST_POOL,
        is_cpu=device.is_processor,
        worker=device.worker.name if device.worker else None,
        sends_top_logits=bool(device.worker and device.worker.paired and device.worker.paired.sends_top_logits),
    )


def unshared_bytes(node: Node, nodes: Iterable[Node]) -> float:
    """Returns what a node can hold without drawing on its memory pool: its room beyond the least of its sharers'."""
    return node.room_bytes - min(each.room_bytes for each in nodes if each.memory_pool == node.memory_pool)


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
                other_bytes = other.used_bytes + graph_cache_bytes(other)
                taken_bytes += max(0, other_bytes - unshared_bytes(nodes[other.name], nodes.values()))
        return int(max(0, min(node.cap_bytes, node.room_bytes - taken_bytes)))

    return tuple(replace(device, budget_bytes=budget_bytes(device)) for device in devices)


def over_budget(devices: Sequence[DevicePlan]) -> list[DevicePlan]:
    """Returns those that would hold more than their budgets."""
    return [each for each in devices if each.used_bytes > each.budget_bytes]


def _with_change(device: Device, change_bytes: int) -> Device:
    # Metal unwires an idle model, and Vulkan may not count other processes, so what is freed may be counted already.
    most_bytes = max(device.free_bytes, device.total_bytes)
    free_bytes = min(most_bytes, max(0, device.free_bytes + change_bytes))
    return replace(device, free_bytes=free_bytes, cap_bytes=max(0, device.cap_bytes + change_bytes))


def _room(device: Device, devices: Sequence[Device], machine: str) -> tuple[float, str | None]:
    """Returns the device's free bytes less the margin, and the name of its memory pool if others may share it."""
    cpu = find(CPU, devices)
    is_all_carve_out = 0 < device.free_bytes == free_carve_out_bytes(device, cpu)
    if device.is_unified and not is_all_carve_out:
        return own_free_bytes(device, cpu) + _less_margin(shared_free_bytes(devices, cpu), cpu), HOST_POOL
    if not device.worker:
        return _less_margin(device.free_bytes, device), device.name
    if not device.is_processor:  # RPC doesn't show whether two workers offer the same GPU
        return _less_margin(device.free_bytes, device), None
    free_bytes: float = device.free_bytes
    if device.free_bytes == device.total_bytes and not device.is_paired:
        free_bytes *= 1 - _UNSEEN_SHARE
    return _less_margin(free_bytes, device), f"{machine} {device.total_bytes}"


def _local_device_behind(remote: Device, devices: Sequence[Device]) -> Device | None:
    """Returns the device that a worker on this machine offers, if only one is of its kind and size."""
    alike = [
        each
        for each in devices
        if not each.worker and each.is_processor == remote.is_processor and each.total_bytes == remote.total_bytes
    ]
    return alike[0] if len(alike) == 1 else None


def _less_margin(free_bytes: float, device: Device) -> float:
    margin_bytes = _MARGIN_BYTES + _MARGIN_SHARE * free_bytes
    if not device.is_processor:
        margin_bytes = min(margin_bytes, _MOST_GPU_MARGIN_BYTES)
    return free_bytes - min(margin_bytes, free_bytes / 3)  # a small device keeps two thirds
