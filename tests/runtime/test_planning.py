"""Checks plans against real loads, on real workers.

Devices are really timed only where no speed could change what a test expects.
"""

import contextlib
import logging
import signal
import threading
from dataclasses import replace

import psutil
import pytest
from benchmarks.workers import FAR, NEAR, WIFI
from benchmarks.workers import workers as workers_behind

import llmrun
from llmrun.config.units import GIB, MIB
from llmrun.rpc.probe import probe
from llmrun.runtime import planner_client
from llmrun.runtime.api import unloaded
from llmrun.runtime.planner_client import run
from llmrun.store.synthetic_gguf import LlamaShape, write_llama
from tests.support import tiny
from tests.support.plans import assert_as_planned, cache_speeds, used
from tests.support.processes import running_worker, wait_until
from tests.support.replies import GREEDY, assert_same, rescorer

pytestmark = pytest.mark.slow

PROMPT = "The three largest cities are"
SETTINGS = {"max_tokens": 12, "ignore_eos": True, **GREEDY}


@pytest.fixture
def rpc(workers):
    return [worker.address for worker in workers]


@pytest.fixture
def plan_at_fixed_speeds(own_home, caplog):
    """An `llmrun.plan` that finds all devices equally fast. It still times the links."""
    caplog.set_level(logging.INFO, "llmrun")

    def plan(path, **options):
        cache_speeds(path, **options)
        result = llmrun.plan(path, **options)
        assert "Timing" not in caplog.text
        return result

    return plan


def blocks(plan):
    return {each["name"]: each["blocks"] for each in plan["devices"] if each["blocks"]}


def reply(model):
    return model.complete(PROMPT, **SETTINGS)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_planned_bytes_are_the_real_ones_for_every_kind_of_memory(tmp_path, rpc, plan_at_fixed_speeds, kind):
    path = tiny.write(kind, tmp_path / "m.gguf")
    layers = {"CPU": 1, rpc[0]: 2, rpc[1]: 3}
    plan = plan_at_fixed_speeds(path, rpc=rpc, layers=layers, cpu_experts=2 if kind == "moe" else 0)
    with llmrun.load(plan) as model:
        assert_as_planned(plan, model)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_split": [1, 2], "cache_type_k": "q8_0"}, {"gpu_layers": 9, "tensor_overrides": {"ffn_up": "RPC0"}}],
    ids=str,
)
def test_planned_bytes_are_the_real_ones_for_a_real_model(model_path, rpc, plan_at_fixed_speeds, options):
    plan = plan_at_fixed_speeds(model_path, rpc=rpc if options else [], **options)
    with llmrun.load(plan) as model:
        assert_as_planned(plan, model)


def test_a_model_that_fits_no_single_budget_is_split_inside_the_caps(model_path, model, rpc):
    memory = {"CPU": 60 * MIB, rpc[0]: 70 * MIB, rpc[1]: 90 * MIB}
    with llmrun.load(model_path, rpc=rpc, memory=memory) as split:
        plan = split.status()["plan"]
        assert_same(reply(split), reply(model), rescorer(model, PROMPT, **SETTINGS))
    assert set(rpc) <= set(blocks(plan)) and plan["predicted"]["turn"]["first_token_s"] > 0
    assert all(used(each) <= each["budget_bytes"] == memory[each["name"]] for each in plan["devices"])
    assert plan["context"] < 4096 and "context of only" in plan["notes"][0]


def test_a_shortfall_is_refused_with_numbers_and_more_memory_cures_it(model_path, rpc):
    options = {"rpc": rpc, "devices": rpc}
    with pytest.raises(llmrun.ModelError, match=r"(?s)short by 6\d MiB.*q8_0.*smaller quant.*another worker"):
        llmrun.load(model_path, memory=dict.fromkeys(rpc, "30M"), **options)
    plan = llmrun.plan(model_path, memory={rpc[0]: "30M", rpc[1]: "1G"}, **options)
    assert plan.context == 8192 and not plan.devices[0].blocks
    assert all(each.used_bytes <= {rpc[0]: 30 * MIB, rpc[1]: GIB}[each.name] for each in plan.devices[1:])


def test_a_context_that_was_set_is_never_shrunk(model_path, plan_at_fixed_speeds):
    assert plan_at_fixed_speeds(model_path, memory={"CPU": "270M"}).context == 4096
    with pytest.raises(llmrun.ModelError, match=r"(?s)context of 8192 it is short.*-c 4\d\d\d"):
        llmrun.load(model_path, memory={"CPU": "270M"}, context=8192)


def test_a_placement_by_hand_gets_a_context_that_fits_or_is_refused(model_path, rpc):
    options = {"rpc": rpc, "tensor_split": [1, 1], "memory": {rpc[0]: "160M"}}
    with llmrun.load(model_path, **options) as model:
        assert model.context == 4096 and used(model.status()["plan"]["devices"][1]) <= 160 * MIB
    with pytest.raises(llmrun.ModelError, match=rf"(?s){rpc[0]} is short by.*-c 4096"):
        llmrun.load(model_path, context=8192, **options)


def test_the_context_aims_at_32k(tmp_path, plan_at_fixed_speeds):
    path = tiny.write("llama", tmp_path / "m.gguf", metadata={"llama.context_length": 131072})
    assert plan_at_fixed_speeds(path).context == 32768
    assert plan_at_fixed_speeds(path, context=0).context == 131072


def test_a_far_worker_is_left_out_and_stays_free(model_path, own_home):
    with workers_behind([NEAR, replace(FAR, round_trip_ms=60)]) as (near, far):
        cache_speeds(model_path, rpc=[far, near])
        with llmrun.load(model_path, rpc=[far, near], devices=[far, near], context=512) as model:
            plan = model.status()["plan"]
            assert probe([far])  # it would be busy
        assert blocks(plan) == {near: 30}
        (unused,) = plan["unused"]
        assert unused["name"] == far and "ms a token" in unused["reason"]


def test_layers_over_slow_links_keep_the_logits_at_home(model_path, plan_at_fixed_speeds):
    with workers_behind([replace(WIFI, megabits_per_s=50)] * 2) as (a, b):
        plan = plan_at_fixed_speeds(model_path, rpc=[a, b], layers={a: 15, b: 15})
    assert [(each.blocks, each.output) for each in plan.devices] == [(0, True), (15, False), (15, False)]
    assert plan.ubatch_size == 512  # the engine cuts smaller pieces itself


def test_only_a_choice_is_timed_and_only_once(tiny_path, rpc, own_home, caplog):
    caplog.set_level(logging.INFO, "llmrun")

    def is_timed(function, **options):
        caplog.clear()
        function(tiny_path, **options)
        return "Timing" in caplog.text

    def load(*args, **options):
        with llmrun.load(*args, **options) as model:
            assert model.status()["plan"]["predicted"]["decode_tokens_per_s"] > 0

    assert not is_timed(load)
    assert not is_timed(load, rpc=rpc, tensor_split=[1, 1])
    assert not is_timed(load, rpc=rpc, gpu_layers=3)
    assert is_timed(load, rpc=rpc[:1])
    assert not is_timed(load, rpc=rpc[:1])
    assert not is_timed(llmrun.plan)
    assert is_timed(llmrun.plan, retime=True)


def test_planning_works_while_a_model_holds_the_worker(tiny_path):
    with running_worker() as worker:
        options = {"rpc": worker.address, "devices": [worker.address]}
        with llmrun.load(tiny_path, **options) as model:
            plan = llmrun.plan(tiny_path, **options)
            assert "busy" in plan.notes[0] and plan.predicted.decode_tokens_per_s > 0
            assert_as_planned(plan, model)
            assert reply(model).tokens


def test_a_busy_worker_that_was_never_seen_needs_a_cap(tiny_path):
    with running_worker() as worker:
        worker.child().send_signal(signal.SIGSTOP)
        with pytest.raises(llmrun.WorkerError, match="--memory"):
            llmrun.plan(tiny_path, rpc=worker.address)
        plan = llmrun.plan(tiny_path, rpc=worker.address, devices=[worker.address], memory={worker.address: "1G"})
    assert plan.devices[1].budget_bytes == GIB and any("guess" in note for note in plan.notes)


def test_a_worker_that_dies_while_it_is_timed_is_named_and_left_out(tiny_path, caplog):
    with running_worker() as worker:
        idle_bytes = worker.child().memory_info().rss

        def kill_once_in_use():
            wait_until(lambda: worker.child().memory_info().rss > idle_bytes + 50 * MIB)
            worker.kill()

        threading.Thread(target=kill_once_in_use).start()
        with llmrun.load(tiny_path, rpc=worker.address) as model:
            assert blocks(model.status()["plan"]) == {"CPU": 6} and f"Worker {worker.address} refused" in caplog.text


def test_a_load_that_runs_out_of_memory_is_planned_again(tmp_path, caplog):
    path = tiny.write("llama", tmp_path / "m.gguf")
    with running_worker() as worker:
        options = {"rpc": worker.address, "devices": [worker.address], "cache_type_k": "f32", "cache_type_v": "f32"}
        first = llmrun.plan(path, **options)
        child = worker.child()
        limit = child.memory_info().vms + int(0.6 * first.devices[1].kv_bytes)
        child.rlimit(psutil.RLIMIT_AS, (limit, limit))
        with unloaded(path, **options) as model:
            assert reply(model).tokens  # sent before the first load failed
            assert model.context < first.context == 32768
        assert f"{worker.address} had less memory than planned" in caplog.text
        with pytest.raises(llmrun.ModelError, match=f"{worker.address} ran out of memory"):
            llmrun.load(path, context=32768, **options)


def test_the_engine_checks_a_plan_against_the_real_worker(tiny_path, rpc, monkeypatch, caplog):
    def underestimate(job):
        plan = run(job)
        host, worker = plan.devices
        smaller = replace(worker, kv_bytes=worker.kv_bytes - 20 * MIB, budget_bytes=worker.used_bytes - 15 * MIB)
        return plan if job.learned else replace(plan, devices=(host, smaller))

    monkeypatch.setattr(planner_client, "run", underestimate)
    with llmrun.load(tiny_path, rpc=rpc[0], gpu_layers=-1) as model:
        assert model.context < 32768 and "less memory than planned" in caplog.text


def test_remote_kv_has_no_copy_on_the_host(model_path, rpc):
    def host_and_kv_bytes(context):
        resident_bytes = [0]
        done = threading.Event()
        others = set(psutil.Process().children())

        def watch():  # the planner's process too
            while not done.wait(0.005):
                for child in set(psutil.Process().children()) - others:
                    with contextlib.suppress(psutil.Error):
                        resident_bytes.append(child.memory_info().rss)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            with llmrun.load(model_path, rpc=rpc, tensor_split=[1, 1], context=context) as model:
                reply(model)
                return max(resident_bytes), sum(each["kv_bytes"] for each in model.status()["plan"]["devices"][1:])
        finally:
            done.set()
            watcher.join()

    small, small_kv = host_and_kv_bytes(4096)
    large, large_kv = host_and_kv_bytes(32768)
    assert large_kv == pytest.approx(8 * small_kv) and small > 50 * MIB
    assert large - small < 0.1 * (large_kv - small_kv)


def test_a_model_far_larger_than_this_machine_is_sized_without_allocating_it(tmp_path):
    path = tmp_path / "huge.gguf"
    write_llama(path, LlamaShape(126, 16384, 53248, 128, 8, 128, 128256), lambda *_: 1)
    with pytest.raises(llmrun.ModelError, match=r"weights take 752\.\d GiB"):
        llmrun.plan(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: llmrun.plan(path, contxt=1), "Did you mean 'context'"),
        (lambda path: llmrun.plan(path, memory={"GPU7": "1G"}), "no device 'GPU7'"),
        (lambda path: llmrun.plan(path, memory="1G"), "mapping"),
        (lambda path: llmrun.load(llmrun.plan(path), context=512), "already holds"),
        (lambda path: llmrun.load(llmrun.Plan(1, (), (), None, 1)), "not made by llmrun.plan"),
    ],
)
def test_bad_calls(tiny_path, call, message):
    with pytest.raises(llmrun.ArgumentError, match=message):
        call(tiny_path)


def test_a_load_ends_with_an_error_if_planning_again_fails(tiny_path, monkeypatch):
    def too_small_then_broken(job):
        if job.learned:
            raise OSError("no memory for a process")
        plan = run(job)
        return replace(plan, devices=(replace(plan.devices[0], kv_bytes=0, compute_bytes=0, budget_bytes=2 * MIB),))

    monkeypatch.setattr(planner_client, "run", too_small_then_broken)
    with pytest.raises(llmrun.ModelError, match=r"(?s)its budget is 2\.0 MiB.*no memory for a process"):
        llmrun.load(tiny_path, devices=[])


def test_a_batch_size_that_a_sliding_window_overrules_gets_a_note(tmp_path, caplog):
    with llmrun.load(tiny.write("sliding", tmp_path / "m.gguf"), batch_size=256, ubatch_size=64):
        assert "so -b is 64" in caplog.text


def test_a_cache_that_a_backend_aborts_on_gives_the_ways_out(tiny_path, monkeypatch):
    def abort(*_):
        raise llmrun.EngineError(
            "The process that plans the placement crashed (Aborted).\n  ggml-backend.cpp:1368: pre-allocated tensor "
            "(cache_k_l0 (view)) in a buffer (Vulkan0) that cannot run the operation (SET_ROWS)"
        )

    monkeypatch.setattr("llmrun.runtime.planner_client.run", abort)
    with pytest.raises(llmrun.ModelError, match=r"^Vulkan0 can't compute with this KV cache.*shorter context"):
        llmrun.plan(tiny_path)
