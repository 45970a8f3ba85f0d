"""Describes models and home clusters that the tests can't have, by their shapes and published specifications.

`python -m tests.support.described` prints the example in docs/placement.md.
"""

import functools
import random
import tempfile
from dataclasses import astuple, replace
from pathlib import Path

from llmrun.config.load_options import load_options
from llmrun.config.units import GIB
from llmrun.native.devices import local_devices
from llmrun.planning.profile.sizing import survey
from llmrun.planning.search import choice, reasons
from llmrun.planning.search.placement import PlacementConstraints
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.topology import Cluster, Link, Node, Speed
from llmrun.store.gguf_header import read_header
from llmrun.store.synthetic_gguf import LlamaShape, write_llama

# ggml's numbers for these types.
Q8_0 = 8
Q4_K = 12
MXFP4 = 39

MODELS = {
    "135M": (LlamaShape(30, 576, 1536, 9, 3, 64, 49152, 8192), lambda *_: Q8_0),
    "360M": (LlamaShape(32, 960, 2560, 15, 5, 64, 49152, 8192), lambda *_: Q8_0),
    "8B": (LlamaShape(32, 4096, 14336, 32, 8, 128, 128256, 131072, tied=False), lambda *_: Q4_K),
    "70B": (LlamaShape(80, 8192, 28672, 64, 8, 128, 128256, 131072, tied=False), lambda *_: Q4_K),
    "120B MoE": (
        LlamaShape(36, 2880, 2880, 64, 8, 64, 201088, 131072, tied=False, experts=128, experts_used=4),
        lambda name, _: MXFP4 if "exps" in name else Q8_0,
    ),
}
# GiB, GB/s of memory, and 32-bit TFLOPS.
HARDWARE = {
    "RTX 4090": (24, 1008, 82.6),
    "RTX 3090": (24, 936, 35.6),
    "RTX 3060": (12, 360, 12.7),
    "Tesla P40": (24, 347, 11.8),
    "M2 Max": (24, 400, 13.6),  # the GPU's share of 32 GiB
    "desktop CPU": (64, 90, 1.2),  # two channels of DDR5-5600
}
PCIE = Link(2e-5, 25e9, 25e9)
ETHERNET = Link(5e-4, 117e6, 117e6)
WIFI = Link(6e-3, 25e6, 25e6)


@functools.cache
def sizes_of(model):
    """Returns the sizes of one of MODELS, from a dry load of a file without weights."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        write_llama(path, *MODELS[model])
        return survey(read_header(path), load_options(None, {}), local_devices()).sizes


def node(name, hardware, link=None, gibibytes=None):
    """Returns a node that is taken to reach 70% of its memory's bandwidth, and to keep 1 GiB back."""
    memory, gigabytes_per_s, teraflops = HARDWARE[hardware]
    per_byte = 1 / (0.7e9 * gigabytes_per_s)
    per_mac = 2 / (1e12 * teraflops)
    speed = Speed(2e-6, per_byte, per_mac, 0, per_byte, per_mac)
    return Node(
        name,
        ((gibibytes or memory) - 1) * GIB,
        speed=speed,
        link=link or Link(),
        remote=link in (ETHERNET, WIFI),
        takes_op_offload=link == PCIE,
        is_cpu="CPU" in hardware,
    )


def paced(name, megabytes_per_s, gigaflops, link=None):
    """Returns a CPU on which a matrix product takes the longer of reading its weights and computing.

    Its attention has the least cost that timing would give it.
    """
    per_mac = 2 / (1e9 * gigaflops)
    speed = Speed(2e-6, 1 / (1e6 * megabytes_per_s), per_mac, per_mac, 0, per_mac / 2, shared_read_time=1)
    return Node(name, 8 * GIB, speed=speed, link=link or Link(), remote=link is not None, is_cpu=True)


def home(*remote, ram_gibibytes=64):
    """Returns a cluster of a gaming PC and these other machines."""
    host = node("CPU", "desktop CPU", gibibytes=ram_gibibytes)
    gpu = node("CUDA0", "RTX 4090", PCIE)
    return Cluster(host, (gpu, *remote), host_overlaps=False)


ATTIC = node("attic", "Tesla P40", ETHERNET)
DEN = node("den", "RTX 3060", ETHERNET)
LAPTOP = node("laptop", "M2 Max", WIFI)


def mistimed(cluster, seed):
    """Returns the cluster with each of its timings off by up to a factor of ten, either way."""
    rng = random.Random(seed)

    def noisy(figures):
        return [value * 10 ** rng.uniform(-1, 1) for value in astuple(figures)]

    nodes = [replace(each, speed=Speed(*noisy(each.speed)), link=Link(*noisy(each.link))) for each in cluster.nodes]
    return cluster.with_nodes(*nodes)


def print_example():
    sizes = sizes_of("70B")
    cluster = home(ATTIC, DEN, LAPTOP)
    placement = choice.choose(sizes, cluster, PlacementConstraints())
    print(placement)
    print(reasons.predict(sizes, cluster, placement))
    costs = Costs(sizes, cluster, placement.setup)
    for holding in costs.holdings(placement):
        if used_bytes := float(costs.bytes_on(*holding)):
            print(holding.node.name, f"{used_bytes / GIB:.1f} GiB")
        else:
            print(holding.node.name, reasons.why_unused(sizes, cluster, placement, holding.node))


if __name__ == "__main__":
    print_example()
