"""How much of each device llmrun may use, and which devices draw on the same memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmrun.config.units import MIB
from llmrun.errors import ArgumentError
from llmrun.planning.search.topology import Node
from llmrun.types.devices import CPU, Device, find
from llmrun.types.plans import DevicePlan

HERE = "this machine"
HOST_POOL = "this machine's RAM"
# A worker keeps up to 1024 graphs in its RAM, with room for two ggml_tensors per node and one per weight.
_KEPT_BYTES_PER_NODE = 1024 * 930
_UNSEEN_SHARE = 0.25  # of a worker's RAM that is taken to be in use, where ggml reports all of it as free


def caps_by_name(memory: Sequence[tuple[str, int]], found: Sequence[Device]) -> dict[str, int]:
    caps: dict[str, int] = {}
    for name, cap in memory:
        if (device := find(name, found)).name in caps:
            raise ArgumentError(f"memory caps {device.name} twice. Give it one cap.")
        caps[device.name] = cap
    return caps


def with_more_free(found: Sequence[Device], more_bytes: Mapping[str, int]) -> list[Device]:
    """On all but plain workers, which are asked while empty. What unified memory frees is free RAM too."""
    more = {each.name: more_bytes.get(each.name, 0) * (each.is_paired or not each.worker) for each in found}
    more[CPU] = sum(more[each.name] for each in found if each.is_unified)
    return [
        replace(
            each,
            free_bytes=max(0, each.free_bytes + more[each.name]),
            cap_bytes=max(0, each.cap_bytes + more[each.name]),
        )
        for each in found
    ]


def _free_bytes(device: Device, found: Sequence[Device], machine: str) -> tuple[float, str | None]:
    """And the name of the memory, if others may share it."""
    local = [each for each in found if not each.worker]
    if device.worker and machine == HERE:
        # It lends one of this machine's devices, if only one is of its kind and size.
        alike = [
            each for each in local if (each.is_processor, each.total_bytes) == (device.is_processor, device.total_bytes)
        ]
        device = alike[0] if len(alike) == 1 else device
    if not device.worker:
        return (find(CPU, found).free_bytes, HOST_POOL) if device.is_unified else (device.free_bytes, device.name)
    if not device.is_processor:
        return device.free_bytes, None
    unseen = _UNSEEN_SHARE * (device.free_bytes == device.total_bytes and not device.is_paired)
    return device.free_bytes * (1 - unseen), f"{machine} {device.total_bytes}"


def node_for(device: Device, found: Sequence[Device], machine: str, cap_bytes: float = math.inf) -> Node:
    """Devices that are on one machine have the same `machine`."""
    free, pool = _free_bytes(device, found, machine)
    if pool == HOST_POOL and not device.is_processor:  # the system lets a GPU have only a part
        cap_bytes = min(cap_bytes, _less_margin(device.free_bytes))
    return Node(
        device.name,
        _less_margin(free),
        cap_bytes,
        remote=device.worker is not None,
        bytes_per_graph_node=_KEPT_BYTES_PER_NODE * bool(device.worker and device.is_processor),
        pool=pool,
        helps_host=device.kind == "gpu" and pool != HOST_POOL,  # beside any other, the CPU repacks its weights
    )


def with_budgets(
    devices: Sequence[DevicePlan], nodes: Mapping[str, Node], graph_nodes_per_block: float
) -> tuple[DevicePlan, ...]:
    """What each may hold, given its graphs and what the others take of a memory that they share."""

    def graph_bytes(device: DevicePlan) -> float:
        return device.blocks * graph_nodes_per_block * nodes[device.name].bytes_per_graph_node

    def budget_bytes(device: DevicePlan) -> int:
        node = nodes[device.name]
        sharing = [each for each in devices if each is not device and node.pool and nodes[each.name].pool == node.pool]
        taken = graph_bytes(device) + sum(each.used_bytes + graph_bytes(each) for each in sharing)
        return int(max(0, min(node.cap_bytes, node.room_bytes - taken)))

    return tuple(replace(device, budget_bytes=budget_bytes(device)) for device in devices)


def _less_margin(free: float) -> float:
    """For what no dry load shows: the process itself, a GPU's kernels and scratch pools, and other programs' growth."""
    return free - min(free / 3, 384 * MIB + 0.03 * free)
