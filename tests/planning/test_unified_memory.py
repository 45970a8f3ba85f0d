"""Checks the budgets of GPUs that share the RAM, on described machines."""

import pytest

from llmrun.cluster.worker import memory_budget
from llmrun.config.units import GIB
from llmrun.planning.search import budgets, choice, shortfall
from llmrun.planning.search.placement import PlacementConstraints
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.topology import Cluster
from llmrun.planning.search.unified_memory import with_system_figures
from llmrun.system.ram import AmdCard, Ram, measure_ram
from llmrun.types.devices import Device, DeviceList
from llmrun.types.plans import DevicePlan
from tests.support.described import sizes_of


def gib(count):
    return int(count * GIB)


def machine(name, free, total, ram_free, ram_total, wired=0, reserved=None, cards=(), description=""):
    """Returns a GPU and a CPU as ggml lists them, and the system's figures. All sizes are in GiB."""
    gpu = Device(name, "gpu" if name == "MTL0" else "igpu", description, gib(free), gib(total))
    cpu = Device("CPU", "cpu", "", gib(ram_total), gib(ram_total))
    amd_cards = tuple(AmdCard(gib(vram), gib(gtt)) for vram, gtt in cards)
    return [gpu, cpu], Ram(gib(ram_free), gib(ram_total), gib(wired), reserved and gib(reserved), amd_cards)


def nodes_of(described, freed=None):
    devices = budgets.with_more_free(with_system_figures(*described), freed or {})
    return [budgets.node_for(each, devices, budgets.THIS_MACHINE) for each in devices]


def limits(described, freed=None):
    return tuple(each.limit_bytes / GIB for each in nodes_of(described, freed))


MAC = machine("MTL0", 10.7, 10.7, 6, 16, wired=1.9)
BUSY_MAC = machine("MTL0", 10.7, 10.7, 3, 16, wired=8)  # another model has wired 6 GiB
HALF_CARVED = machine("Vulkan0", 80, 80, 20, 96, cards=[(32, 48)])
LAPTOP = machine("Vulkan0", 24, 24, 10, 32)


@pytest.mark.parametrize(
    ("described", "gpu", "cpu"),
    [
        pytest.param(MAC, 10.0, 5.4, id="a Mac"),
        pytest.param(BUSY_MAC, 4.2, 2.5, id="a Mac with a model loaded"),
        pytest.param(machine("MTL0", 10.7, 10.7, 0.5, 16, wired=1.9), 10.0, 1.6, id="a Mac under pressure"),
        pytest.param(machine("MTL0", 96, 96, 70, 128, wired=5), 95, 67.5, id="a large Mac"),
        pytest.param(machine("MTL0", 8, 8, 3, 16, wired=6, description="AMD Radeon Pro"), 7.4, 2.5, id="an Intel Mac"),
        pytest.param(machine("Vulkan0", 108, 108, 26, 31), 107, 24.8, id="a carve-out known by its size"),
        pytest.param(machine("ROCm0", 96, 96, 26, 31, cards=[(96, 15.5)]), 95, 24.8, id="ROCm in a carve-out"),
        pytest.param(machine("Vulkan0", 201, 201, 26, 31, cards=[(96, 105)]), 120.8, 24.8, id="GTT beyond the RAM"),
        pytest.param(machine("Vulkan0", 111, 111, 20, 64, reserved=64), 83, 19, id="a carve-out on Windows"),
        pytest.param(machine("Vulkan0", 71, 111, 20, 64, reserved=64), 43, 19, id="a carve-out partly in use"),
        pytest.param(HALF_CARVED, 51, 19, id="a carve-out smaller than the RAM"),
        pytest.param(machine("ROCm0", 48, 48, 20, 96, cards=[(32, 48)]), 19, 19, id="ROCm beside a carve-out"),
        pytest.param(machine("Vulkan0", 128, 128, 60, 124), 57.8, 57.8, id="a driver that may map all the RAM"),
        pytest.param(machine("Vulkan0", 17, 17, 10, 32, cards=[(24, 16), (1, 16)]), 10.3, 9.3, id="beside a card"),
        pytest.param(LAPTOP, 9.3, 9.3, id="no carve-out"),
        pytest.param(machine("CUDA0", 110, 120, 50, 120), 48.1, 48.1, id="CUDA, with a mapped model"),
    ],
)
def test_budgets(described, gpu, cpu):
    assert limits(described) == pytest.approx((gpu, cpu), abs=0.1)


@pytest.mark.parametrize(
    ("described", "on_gpu", "left_for_cpu"), [(MAC, 4, 5.4), (MAC, 10, 2.1), (HALF_CARVED, 30, 19), (LAPTOP, 6, 3.3)]
)
def test_the_cpu_gets_what_the_gpu_leaves_of_the_ram(described, on_gpu, left_for_cpu):
    nodes = {each.name: each for each in nodes_of(described)}
    held = [DevicePlan(name, 1, False, gib(used), 0, 0) for name, used in zip(nodes, (on_gpu, 1), strict=True)]
    assert budgets.with_budgets(held, nodes, 0)[1].budget_bytes / GIB == pytest.approx(left_for_cpu, abs=0.1)


def test_a_model_that_leaves_frees_its_memory_once():
    assert limits(BUSY_MAC, {"MTL0": gib(6)}) == pytest.approx((10.0, 8.4), abs=0.1)
    assert limits(MAC, {"MTL0": gib(6)})[0] == limits(MAC)[0]  # it was idle, so nothing of it was wired
    in_use = machine("Vulkan0", 40, 80, 12, 96, cards=[(32, 48)])
    assert limits(in_use, {"Vulkan0": gib(40)}) == limits(HALF_CARVED)


@pytest.mark.parametrize(
    ("described", "most"),
    [
        (machine("MTL0", 48, 48, 20, 64, wired=3), 50),
        (machine("Vulkan0", 32, 32, 30, 32, cards=[(16, 16)]), 46),
        (machine("Vulkan0", 32, 32, 15, 32, cards=[(16, 16)]), None),
        (machine("MTL0", 24, 24, 24, 32, wired=2), None),
    ],
)
def test_the_search_uses_a_gpus_own_memory_and_the_ram_once(described, most):
    sizes = sizes_of("70B")
    gpu, cpu = nodes_of(described)
    cluster = Cluster(cpu, (gpu,)).with_nominal_speeds()
    placement = choice.choose(sizes, cluster, PlacementConstraints(context=4096))
    assert bool(placement) == bool(most)
    if placement:
        costs = Costs(sizes, cluster, placement.setup)
        assert 36 * GIB < sum(float(costs.bytes_on(*each)) for each in costs.holdings(placement)) < most * GIB


def test_a_shortfall_says_that_the_budgets_overlap():
    gpu, cpu = nodes_of(MAC)
    message = shortfall.explain(sizes_of("70B"), Cluster(cpu, (gpu,)), PlacementConstraints(), q8_share=1)
    assert "CPU 5.4 GiB, MTL0 10.0 GiB, but CPU and MTL0 have only 12.1 GiB between them." in message


def test_linux_tells_the_sizes_of_amds_gpus(tmp_path):
    card = tmp_path / "sys/class/drm/card1/device"
    card.mkdir(parents=True)
    (card / "mem_info_vram_total").write_text("536870912\n")
    (card / "mem_info_gtt_total").write_text("8589934592\n")
    assert measure_ram(tmp_path).amd_cards == (AmdCard(gib(0.5), gib(8)),)


def worker_on(monkeypatch, described, count):
    devices, ram = described
    monkeypatch.setattr(memory_budget.provision, "ensure", lambda rpc: None)
    monkeypatch.setattr(memory_budget, "_list_devices", lambda _: DeviceList(devices[:count], ""))
    monkeypatch.setattr(memory_budget, "measure_ram", lambda: ram)
    monkeypatch.setattr(memory_budget, "free_ram_bytes", lambda: ram.free_bytes)
    return memory_budget.MemoryBudget((), threads=1)


def offered(worker):
    return [each.device.free_bytes / GIB for each in worker.measure(skip_gpus=False)]


@pytest.mark.parametrize(
    ("described", "free"),
    [(MAC, [10.7]), (BUSY_MAC, [4.7]), (MAC, [10.7, 2]), (LAPTOP, [10]), (LAPTOP, [10, 0]), (HALF_CARVED, [52])],
)
def test_a_paired_worker_offers_each_byte_once(monkeypatch, described, free):
    assert offered(worker_on(monkeypatch, described, len(free))) == pytest.approx(free, abs=0.1)


def test_a_mac_worker_does_not_offer_what_an_idle_client_holds(monkeypatch):
    worker = worker_on(monkeypatch, MAC, 1)
    assert worker.reserve(memory_budget.SessionMemory(), 0, gib(7))
    assert offered(worker) == pytest.approx([3.7], abs=0.1)
