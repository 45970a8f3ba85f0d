"""Checks what the search makes of llama.cpp's pipelining and of its MoE cache, on described GPUs."""

import re
from dataclasses import replace

import life_size
import pytest
from life_size import sizes_of
from placement_table import MACHINES, cluster_of

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import load_options
from llmrun.config.model_params import ModelParams
from llmrun.config.units import GIB, MIB
from llmrun.native.devices import local_devices
from llmrun.native.dry_run import DryModel
from llmrun.planning.profile.stub_rpc_server import StubRpcServer
from llmrun.planning.search import choice, setup_search, shortfall
from llmrun.planning.search.placement import Placement, PlacementConstraints, Setup
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.topology import Cluster
from llmrun.store.gguf_header import read_header
from llmrun.types.devices import CPU, find, remote_devices
from llmrun.types.layout import Layout, resolve
from llmrun.types.workers import Worker
from tests.support.described import PCIE, node

LLAMA = "Llama 3.3 70B"


def two_gpus(first="RTX 3090", second="RTX 3090"):
    gpus = (node("CUDA0", first, PCIE), node("CUDA1", second, PCIE))
    return Cluster(node(CPU, "desktop CPU"), gpus, host_overlaps=False)


@pytest.mark.parametrize("gpus", [("RTX 3090", "RTX 3090"), ("RTX 4090", "RTX 3090"), ("RTX 3090", "RTX 4090")])
def test_a_70b_on_two_24_gb_gpus_is_pipelined(gpus):
    placement = choice.choose(sizes_of(LLAMA), two_gpus(*gpus), PlacementConstraints())
    assert placement.setup.pipelined and placement.setup.ubatch_size >= 256
    assert len(placement.stages) == 2 and placement.output == placement.stages[-1][0]


def test_an_output_layer_on_the_first_gpu_slows_the_prompt():
    stages = (("CUDA0", 40), ("CUDA1", 40))

    def first_token_s(setup):
        return Costs(sizes_of(LLAMA), two_gpus(), setup).times(Placement(stages, setup)).first_token_s

    assert first_token_s(Setup(8192, 256, "CUDA0")) > 1.5 * first_token_s(Setup(8192, 256, "CUDA1", pipelined=True))


def test_pipelining_goes_where_its_copies_would_push_a_block_to_the_cpu():
    sizes = sizes_of(LLAMA)
    cluster = two_gpus()
    stages = (("CUDA0", 41), ("CUDA1", 39))
    costs = Costs(sizes, cluster, Setup(16384, 256, "CUDA1"))
    _, *on_gpus = costs.holdings(Placement(stages, costs.setup))
    tight = cluster.with_nodes(*(replace(each.node, room_bytes=costs.bytes_on(*each) + MIB) for each in on_gpus))
    placement = choice.choose(sizes, tight, PlacementConstraints(16384))
    assert CPU not in placement.spans() and not placement.setup.pipelined


def test_only_a_named_output_device_turns_the_pipeline_off():
    params = ModelParams(layers={"CUDA0": 41, "CUDA1": 39})
    assert not resolve(params, MACHINES["2 x 24 GB"]).overrides
    assert resolve(params, MACHINES["2 x 24 GB"], "CUDA1").overrides


@pytest.mark.parametrize("model", [LLAMA, "Gemma 3 27B"])
def test_the_pipelines_copies_are_those_of_a_dry_load(tmp_path, model):
    """Stub workers stand in for the GPUs, since llama.cpp pipelines them too."""
    header = read_header(life_size.write(model, tmp_path))
    stub = StubRpcServer(remote_devices([Worker("stub", "", memory_bytes=((1, 1), (1, 1)))]))
    first, second = stub.devices
    options = load_options(None, {})
    sizes = sizes_of(model)
    setup = Setup(16384, 512, "CUDA1")

    def real_bytes(overrides):
        layout = Layout((first, second), (1, 1), None, overrides)
        with DryModel(header, options.params, layout, find(CPU, local_devices())) as dry:
            params = context_params_of(options, setup.context, dry.model, setup.sequences)
            return [each.compute_bytes for each in dry.footprint(params, stub.buffer_bytes).devices]

    def estimated_bytes(pipelined):
        costs = Costs(sizes, two_gpus(), replace(setup, pipelined=pipelined))
        return [costs.bytes_on(*each) for each in costs.holdings(Placement((("CUDA0", 30), ("CUDA1", 30)), setup))]

    real = [on - off for on, off in zip(real_bytes(()), real_bytes((("^output_norm", second),)), strict=True)]
    estimated = [on - off for on, off in zip(estimated_bytes(True), estimated_bytes(False), strict=True)]
    assert estimated == pytest.approx(real, rel=0.03)  # ggml packs the other tensors a little differently


def test_the_moe_cache_takes_the_place_of_experts_on_the_gpu():
    sizes = sizes_of("gpt-oss-120b")
    cluster = cluster_of(MACHINES["24 GB GPU"])
    cache_bytes = 3 * sizes.blocks[0].expert_bytes
    constraints = PlacementConstraints(8192, 512)
    small, large = (
        choice.choose(replace(sizes, moe_cache_bytes=MIB + more), cluster, constraints) for more in (0, cache_bytes)
    )
    assert large.stages == (("CUDA0", 36),) and large.setup.cpu_experts == small.setup.cpu_experts + 3


def test_two_gpus_divide_the_moe_cache():
    sizes = replace(sizes_of("gpt-oss-20b"), moe_cache_bytes=8 * GIB)
    gpus = tuple(node(name, "RTX 3090", PCIE, gibibytes=5.8) for name in ("CUDA0", "CUDA1"))
    cluster = Cluster(node(CPU, "desktop CPU", gibibytes=32), gpus)
    constraints = PlacementConstraints(cpu_experts=24)
    assert setup_search.fits(sizes, cluster, constraints, 8192)
    assert not setup_search.fits(replace(sizes, moe_cache_bytes=12 * GIB), cluster, constraints, 8192)


def test_a_shortfall_names_the_largest_moe_cache_that_fits():
    cluster = cluster_of(MACHINES["12 GB GPU"])
    constraints = PlacementConstraints(8192, cpu_experts=40)

    def sizes_with(cache_bytes):
        return replace(sizes_of("Qwen3.5 35B-A3B"), moe_cache_bytes=cache_bytes)

    message = shortfall.explain(sizes_with(12 * GIB), cluster, constraints, q8_share=1)
    most = int(re.search(r"--moe-cache-mib (\d+)", message)[1])
    fits = [setup_search.fits(sizes_with(each * MIB), cluster, constraints, 8192) for each in (most, most + 1)]
    assert fits == [True, False]


def test_a_gpu_that_is_too_small_for_the_moe_cache_is_named():
    sizes = replace(sizes_of("gpt-oss-20b"), moe_cache_bytes=8 * GIB)
    cluster = Cluster(node(CPU, "desktop CPU", gibibytes=32), (node("CUDA0", "RTX 3090", PCIE, gibibytes=4),))
    message = shortfall.explain(sizes, cluster, PlacementConstraints(), q8_share=1)
    assert re.search(r"\d GiB more on CUDA0", message) and "-ngl 0" not in message
