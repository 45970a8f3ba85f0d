"""Checks how much of each kind of device the planner may use, and which devices share a memory."""

import pytest

from llmrun import ArgumentError
from llmrun.config.units import GIB
from llmrun.planning.search import budgets
from llmrun.types.devices import Device, find, remote_devices
from llmrun.types.plans import DevicePlan
from llmrun.types.workers import Worker


def worker(address, free, total, cpu=True):
    return Worker(address, address, ((free * GIB, total * GIB),), (0,) if cpu else ())


WORKERS = [
    worker("127.0.0.1:1", 32, 32),
    worker("127.0.0.1:2", 64, 64),  # a tunnel
    worker("10.0.0.2:1", 16, 16),
    worker("127.0.0.1:3", 6, 24, cpu=False),
    worker("10.0.0.2:2", 16, 16),
    worker("10.0.0.2:3", 7, 8, cpu=False),
]
DEVICES = [
    *remote_devices(WORKERS),
    Device("CUDA0", "gpu", "", 6 * GIB, 24 * GIB),
    Device("MTL0", "gpu", "", 8 * GIB, 8 * GIB),
    Device("Vulkan0", "igpu", "", 30 * GIB, 30 * GIB),
    Device("CPU", "cpu", "", 10 * GIB, 32 * GIB),
]
MACHINES = {each.name: budgets.THIS_MACHINE if each.name.startswith("127") else "10.0.0.2" for each in WORKERS}
NODES = {each.name: budgets.node_for(each, DEVICES, MACHINES.get(each.name, budgets.THIS_MACHINE)) for each in DEVICES}


@pytest.mark.parametrize(
    ("name", "free"),
    [
        ("CPU", 10),
        ("CUDA0", 6),
        ("MTL0", 8),
        ("Vulkan0", 10),
        ("127.0.0.1:1", 10),
        ("10.0.0.2:1", 12),
        ("10.0.0.2:3", 7),
    ],
)
def test_a_budget_is_what_is_really_free_less_a_margin(name, free):
    assert (free - 1) * GIB < NODES[name].limit_bytes < (free - 0.3) * GIB


def test_which_devices_share_a_memory():
    def sharing(name):
        return {
            each.name for each in NODES.values() if each.memory_pool and each.memory_pool == NODES[name].memory_pool
        }

    assert sharing("CPU") == {"CPU", "MTL0", "Vulkan0", "127.0.0.1:1"}
    assert sharing("10.0.0.2:1") == {"10.0.0.2:1", "10.0.0.2:2"}
    assert sharing("127.0.0.1:2") == {"127.0.0.1:2"} and sharing("CUDA0") == {"CUDA0", "127.0.0.1:3"}


def test_budgets_leave_room_for_sharers_and_for_a_cpu_workers_graphs():
    names = ("10.0.0.2:1", "10.0.0.2:2", "10.0.0.2:3")
    first, _, gpu = budgets.with_budgets([DevicePlan(name, 16, False, 4 * GIB, 0, 0) for name in names], NODES, 32)
    graphs_bytes = NODES[names[0]].room_bytes - 4 * GIB - first.budget_bytes
    assert 0.8 * GIB < graphs_bytes < 1.1 * GIB
    assert gpu.budget_bytes == int(NODES[names[2]].room_bytes)


def test_caps_go_by_any_name_but_only_once():
    assert budgets.caps_by_name([("RPC2", 5), ("cpu", 6)], DEVICES) == {find("RPC2", DEVICES).name: 5, "CPU": 6}
    with pytest.raises(ArgumentError, match="twice"):
        budgets.caps_by_name([("RPC2", 5), ("10.0.0.2:1", 6)], DEVICES)
