"""Writes the table in docs/placement.md of where popular models land on common machines.

The models are those of `life_size.py`. The machines are described by their memory, and get the planner's own budgets
and search, at the nominal speed of each kind of device. A test checks that the table is current.
"""

import re
from pathlib import Path

from life_size import MODELS, sizes_of

from llmrun.config.context_params import DEFAULT_UBATCH, LONGEST_CHOSEN_CONTEXT
from llmrun.config.units import GIB, KIB
from llmrun.planning.search import budgets, choice
from llmrun.planning.search.context_length import USEFUL_CONTEXT
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.placement import Placement, PlacementConstraints
from llmrun.planning.search.sequence_count import USUAL_SLOTS
from llmrun.planning.search.topology import Cluster
from llmrun.types.devices import CPU, Device

PATH = Path(__file__).resolve().parent.parent / "docs" / "placement.md"
_TABLE = re.compile(r"^\| Model \| Weights .*\n(\|.*\n)*", re.MULTILINE)

_FREE_RAM_SHARE = 0.8
_DRIVER_GIBIBYTES = 0.5  # of a graphics card, which its driver and the desktop hold


def _ram(gibibytes: float) -> Device:
    return Device(CPU, "cpu", "", int(_FREE_RAM_SHARE * gibibytes * GIB), int(gibibytes * GIB))


def _pc(*cards: float, ram: float) -> list[Device]:
    gpus = [
        Device(f"CUDA{index}", "gpu", "", int((gibibytes - _DRIVER_GIBIBYTES) * GIB), int(gibibytes * GIB))
        for index, gibibytes in enumerate(cards)
    ]
    return [*gpus, _ram(ram)]


def _mac(ram: float, working_set: float) -> list[Device]:
    return [Device("MTL0", "gpu", "Apple M4", int(working_set * GIB), int(working_set * GIB)), _ram(ram)]


def _integrated(ram: int, carve_out: int) -> list[Device]:
    gpu = Device("Vulkan0", "igpu", "", carve_out * GIB, carve_out * GIB, carve_out_bytes=carve_out * GIB)
    return [gpu, _ram(ram - carve_out)]


MACHINES = {
    "12 GB GPU": _pc(12, ram=32),
    "16 GB GPU": _pc(16, ram=32),
    "24 GB GPU": _pc(24, ram=64),
    "2 x 24 GB": _pc(24, 24, ram=64),
    "16 GB Mac": _mac(16, working_set=10.7),
    "36 GB Mac": _mac(36, working_set=27),
    "64 GB Mac": _mac(64, working_set=48),
    "128 GB iGPU": _integrated(128, carve_out=96),
}


def cluster_of(devices: list[Device]) -> Cluster:
    """Returns a machine's devices, of which the CPU is the last, with their budgets and nominal speeds."""
    *gpus, host = (budgets.node_for(each, devices, budgets.THIS_MACHINE) for each in devices)
    return Cluster(host, tuple(gpus), host_overlaps=False).with_nominal_speeds()


def place(sizes: Sizes, cluster: Cluster) -> Placement | None:
    """Returns the placement of `llmrun serve`, which searches only if a lone GPU can't hold a useful context."""
    if len(cluster.others) == 1:
        gpu = cluster.others[0].name
        on_gpu = PlacementConstraints(ubatch_size=DEFAULT_UBATCH, stages=((gpu, len(sizes.blocks)),))
        placement = choice.choose(sizes, cluster, on_gpu)
        if placement and placement.output == gpu and placement.setup.context >= USEFUL_CONTEXT:
            return placement
    return choice.choose(sizes, cluster, PlacementConstraints())


def needs(model: str) -> list[str]:
    """Returns the cells that start a model's row."""
    sizes = sizes_of(model)
    one, usual = (sizes.kv_bytes(LONGEST_CHOSEN_CONTEXT, DEFAULT_UBATCH, slots) / GIB for slots in (1, USUAL_SLOTS))
    return [model, f"{sizes.weights_bytes / GIB:.1f}", f"{one:.1f} / {usual:.1f}"]


def landing(model: str, machine: str) -> str:
    """Returns the cell for a model on a machine."""
    sizes = sizes_of(model)
    placement = place(sizes, cluster_of(MACHINES[machine]))
    if not placement:
        return "no"
    setup = placement.setup
    text = f"{setup.context / KIB:g}K, {setup.sequences.parallel}"
    on_cpu = [
        f"{count} {what}" for count, what in ((dict(placement.stages).get(CPU), "B"), (setup.cpu_experts, "E")) if count
    ]
    if not on_cpu and placement.output == CPU:
        on_cpu = ["O"]
    return f"{text}; {', '.join(on_cpu)}" if on_cpu else f"**{text}**"


def table() -> str:
    header = ["Model", "Weights", "KV", *MACHINES]
    rows = [[*needs(model), *(landing(model, machine) for machine in MACHINES)] for model in MODELS]
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|\n")
    return "".join(lines)


def published_rows() -> dict[str, list[str]]:
    """Returns the cells of the table that the docs have now, by the first of each row."""
    lines = _TABLE.search(PATH.read_text("utf-8"))
    rows = [line.strip("| ").split(" | ") for line in (lines[0] if lines else "").splitlines()]
    return {cells[0]: cells for cells in rows}


if __name__ == "__main__":
    PATH.write_text(_TABLE.sub(table(), PATH.read_text("utf-8")), "utf-8", newline="\n")
