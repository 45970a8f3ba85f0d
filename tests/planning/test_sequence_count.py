"""Checks the choice of slots and spare sequences, on life-size shapes and described machines."""

import re
from dataclasses import replace

import life_size
import pytest
from life_size import sizes_of
from placement_table import MACHINES, cluster_of

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import load_options
from llmrun.config.sequences import Sequences
from llmrun.config.units import GIB, MIB
from llmrun.errors import ModelError
from llmrun.native.devices import local_devices
from llmrun.native.dry_run import DryModel
from llmrun.planning.job import PlanJob
from llmrun.planning.planner import Planner
from llmrun.planning.profile import memory_estimator
from llmrun.planning.search import choice, setup_search, shortfall
from llmrun.planning.search.placement import PlacementConstraints
from llmrun.planning.search.sequence_count import SequenceLimits, fewest_sequences
from llmrun.planning.search.topology import Cluster
from llmrun.store.gguf_header import read_header
from llmrun.types.devices import CPU, Device, find
from llmrun.types.layout import Layout
from tests.support.described import ATTIC, mistimed, node

# KV and state at 32K, by llama.cpp's formulas for llama-server's four sequences in one pool.
LLAMA_SERVER_MIB = {"Gemma 3 12B": 3488, "Gemma 3 27B": 4432, "Qwen3.5 27B": 2646.5, "gpt-oss-20b": 792}


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("life_size")
    return {name: read_header(life_size.write(name, folder)) for name in LLAMA_SERVER_MIB}


@pytest.fixture(autouse=True)
def ample_ram(monkeypatch):
    monkeypatch.setattr(memory_estimator, "_find_devices", lambda _: [Device(CPU, "cpu", "", 512 * GIB, 512 * GIB)])


def plan_on_cpu(header, draft=None, **options):
    """Runs the whole planner, as on a machine with no GPU and so much RAM that only a cap limits it."""
    job = PlanJob(header, load_options(None, options), (), draft)
    return Planner(job, report=lambda _: None).plan()


def pc(gpu_gibibytes, *workers):
    """Returns a PC whose GPU has exactly this budget."""
    cluster = cluster_of(MACHINES["24 GB GPU"])
    return cluster.with_nodes(replace(cluster.others[0], room_bytes=gpu_gibibytes * GIB), *workers)


def place(model, cluster, context=None, **limits):
    constraints = PlacementConstraints(context, sequence_limits=SequenceLimits(**limits))
    return choice.choose(sizes_of(model), cluster, constraints)


def is_wholly_on_gpu(placement):
    return [name for name, _ in placement.stages] == [placement.output] == ["CUDA0"] and not placement.setup.cpu_experts


@pytest.mark.parametrize(
    ("model", "parallel", "sequences"),
    [
        ("Gemma 3 12B", 4, (4, 5)),
        ("Gemma 3 12B", None, (4, 5)),
        ("Gemma 3 27B", 4, (4, 5)),
        ("Gemma 3 27B", None, (4, 5)),
        ("Qwen3.5 27B", 4, (4, 5)),
        ("Qwen3.5 27B", None, (4, 5)),
        ("gpt-oss-20b", 4, (4, 28)),
        ("gpt-oss-20b", None, (8, 30)),
    ],
)
def test_a_24_gb_gpu_holds_32k_within_a_tenth_of_llama_servers_kv(model, parallel, sequences):
    placement = place(model, cluster_of(MACHINES["24 GB GPU"]), parallel=parallel)
    setup = placement.setup
    assert (setup.context, setup.sequences) == (32768, sequences) and is_wholly_on_gpu(placement)
    kv_bytes = sizes_of(model).kv_bytes(32768, setup.ubatch_size, setup.sequences.total)
    assert kv_bytes <= 1.1 * LLAMA_SERVER_MIB[model] * MIB


@pytest.mark.parametrize("model", LLAMA_SERVER_MIB)
def test_the_memory_model_gives_llama_cpps_own_sizes(headers, model):
    sizes = sizes_of(model)
    assert sizes.kv_bytes(32768, 512, 4) == LLAMA_SERVER_MIB[model] * MIB
    for_ubatch = {size: load_options(None, {"ubatch_size": size}) for size in (64, 2048)}
    layout = Layout((), (), None, ())
    with DryModel(headers[model], for_ubatch[64].params, layout, find(CPU, local_devices())) as dry:
        for context, ubatch_size, total in ((3000, 2048, 7), (100_000, 64, 3)):
            params = context_params_of(for_ubatch[ubatch_size], context, dry.model, Sequences(1, total))
            assert sizes.kv_bytes(context, ubatch_size, total) == dry.footprint(params).devices[0].kv_bytes


def test_gemma_3_12b_has_32k_in_11_gib(headers):
    placement = place("Gemma 3 12B", pc(11))
    assert placement.setup.context == 32768 and is_wholly_on_gpu(placement)
    plan = plan_on_cpu(headers["Gemma 3 12B"], memory={CPU: "11G"})
    assert (plan.context, plan.parallel, plan.spare_sequences) == (32768, 4, 1) and not plan.notes
    assert plan.devices[0].kv_bytes <= 1.1 * LLAMA_SERVER_MIB["Gemma 3 12B"] * MIB


@pytest.mark.parametrize(
    ("model", "gibibytes"), [("Gemma 3 27B", 13.8), ("Gemma 3 27B", 17.7), ("Qwen3.5 27B", 17), ("Qwen3.5 35B-A3B", 15)]
)
def test_sequences_never_cost_context_or_weights_on_the_gpu(model, gibibytes):
    chosen = place(model, pc(gibibytes))
    leanest = choice.choose(sizes_of(model), pc(gibibytes), PlacementConstraints(sequences=Sequences(1, 1)))
    assert (chosen.stages, chosen.output) == (leanest.stages, leanest.output)
    assert (chosen.setup.context, chosen.setup.cpu_experts) == (leanest.setup.context, leanest.setup.cpu_experts)


def test_spare_sequences_go_first_and_then_slots_one_by_one():
    placements = [place("Gemma 3 27B", pc(gibibytes)) for gibibytes in (20.5, 20.1, 19.7, 19.3, 18.9)]
    assert [each.setup.sequences for each in placements] == [(4, 5), (4, 4), (3, 3), (2, 2), (1, 1)]
    assert all(each.setup.context == 32768 and is_wholly_on_gpu(each) for each in placements)


@pytest.mark.parametrize("context", [None, 32768])
def test_no_worker_is_brought_in_for_sequences_whatever_the_timings(context):
    cluster = pc(19.3, ATTIC)
    assert is_wholly_on_gpu(place("Gemma 3 27B", cluster, context))
    assert {place("Gemma 3 27B", mistimed(cluster, seed), context).setup.sequences for seed in range(3)} == {(2, 2)}


def test_a_worker_that_is_needed_anyway_has_room_for_sequences():
    assert place("Gemma 3 27B", pc(11, ATTIC)).setup.sequences == (4, 5)


def test_slots_that_were_given_stay_and_the_context_goes():
    setup = place("Gemma 3 27B", pc(19.3), parallel=4).setup
    assert setup.sequences.parallel == 4 and setup.context < 32768


@pytest.mark.parametrize(
    ("model", "gibibytes", "context", "limits", "sequences"),
    [
        pytest.param("Llama 3.3 70B", 23, None, {}, (8, 32), id="a dense model's are free"),
        pytest.param("Gemma 3 27B", 23, 4096, {}, (8, 32), id="so are those of a pool as large as the context"),
        pytest.param("Gemma 3 27B", 23, 8192, {}, (4, 4), id="four slots where one more costs over a tenth"),
        pytest.param("Gemma 3 27B", 23, None, {"parallel": 1}, (1, 1), id="a chat"),
        pytest.param("Qwen3.5 27B", 23, 4096, {"parallel": 1}, (1, 2), id="a chat's spare state for drafts"),
        pytest.param("Qwen3.5 27B", 23, 4096, {"parallel": 1, "may_draft": False}, (1, 1), id="no drafts"),
        pytest.param("Qwen3.5 27B", 23, None, {"parallel": 16}, (16, 18), id="many slots"),
        pytest.param("Gemma 3 27B", 23, None, {"most": Sequences(2, 2)}, (2, 2), id="an earlier load's"),
    ],
)
def test_the_count(model, gibibytes, context, limits, sequences):
    assert place(model, pc(gibibytes), context, **limits).setup.sequences == sequences


def test_a_recurrent_model_keeps_a_spare_state_for_drafts_that_were_asked_for():
    def fewest(**options):
        return fewest_sequences(SequenceLimits.of(load_options(None, options), None), sizes_of("Qwen3.5 27B"))

    assert (fewest(), fewest(draft_tokens=4), fewest(parallel=4, draft_model="small")) == ((1, 1), (1, 2), (4, 5))


def test_a_shortfall_names_the_most_slots_that_fit():
    sizes = sizes_of("Gemma 3 27B")
    cluster = Cluster(node(CPU, "desktop CPU", gibibytes=21))

    def constraints(parallel):
        return PlacementConstraints(32768, sequence_limits=SequenceLimits(parallel))

    parallel = int(re.search(r"fewer slots: -np (\d+)", shortfall.explain(sizes, cluster, constraints(16), 1))[1])
    fits = [setup_search.fits(sizes, cluster, constraints(each), 32768) for each in (parallel, parallel + 1)]
    assert fits == [True, False]
    small = Cluster(node(CPU, "desktop CPU", gibibytes=12))
    assert "fewer slots (-np) are not enough" in shortfall.explain(sizes, small, constraints(16), 1)
    assert "slots" not in shortfall.explain(sizes, small, constraints(None), 1)


@pytest.mark.slow
def test_a_placement_by_hand_gives_up_slots_or_names_them(headers):
    options = {"gpu_layers": 0, "memory": {CPU: "10G"}, "context": 32768}
    plan = plan_on_cpu(headers["Gemma 3 12B"], **options)
    assert (plan.parallel, plan.spare_sequences) == (2, 0) and "only 2 requests run" in plan.notes[0]
    assert "-np 2" in " ".join(plan.llama_server_flags) and "2 slots" in str(plan)
    with pytest.raises(ModelError, match="fewer slots: -np 2\n"):
        plan_on_cpu(headers["Gemma 3 12B"], parallel=4, **options)


@pytest.mark.slow
def test_a_draft_model_gets_its_sequences_after_the_target(headers):
    header = headers["gpt-oss-20b"]

    def plan_within(cap_bytes):
        plan = plan_on_cpu(header, draft=header, draft_model="same", context=8192, memory={CPU: cap_bytes})
        assert plan.devices[0].used_bytes <= plan.devices[0].budget_bytes == cap_bytes
        return plan

    ample = plan_within(64 * GIB)
    assert ample.recipe.draft.sequences == ample.recipe.sequences
    short = plan_within(ample.devices[0].used_bytes - 16 * MIB)
    assert short.recipe.sequences == ample.recipe.sequences
    assert 2 <= short.recipe.draft.sequences.total < ample.recipe.draft.sequences.total
