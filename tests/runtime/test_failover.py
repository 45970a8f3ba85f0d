"""Workers that go and come back. scripts/faults does far more of this."""

import contextlib

import pytest
from benchmarks.machines import machine
from chaos.faults import Fault, fault_injector

import llmrun
from llmrun.runtime.lifecycle import rebalance
from tests.support.processes import running_worker, wait_until
from tests.support.replies import GREEDY, assert_same, rescorer

SETTINGS = {"max_tokens": 400, "ignore_eos": True, **GREEDY}


def holders(model):
    return [each["name"] for each in model.status()["plan"]["devices"] if each["blocks"]]


def test_a_few_faults_under_load(model_path):
    faults = [("freeze", "decode", "plain"), ("cut", "prefill", "paired"), ("restart", "load", "paired")]
    with fault_injector(model_path) as cluster:
        assert [cluster.run(Fault(*each, seed=1)).problems for each in faults] == [[], [], []]


def test_a_split_by_hand_falls_back_inside_its_list_and_returns(tiny_path, own_home, monkeypatch, caplog):
    for name in ("PROBE_S", "IDLE_S", "STEADY_S"):
        monkeypatch.setattr(rebalance, name, 0.2)
    with machine(None) as a, machine(None) as b:
        rpc = [a.name, b.name]
        with llmrun.load(tiny_path, rpc=rpc, devices=["RPC0", "RPC1"], tensor_split=[1, 1], context=512) as model:
            reference, stream = model.complete("a", **SETTINGS), model.stream_completion("a", **SETTINGS)
            text = next(stream)
            a.kill()
            assert text + "".join(stream) == stream.reply().text
            assert_same(stream.reply(), reference, rescorer(tiny_path, "a", **SETTINGS), tolerance=0.05)
            assert (holders(model), model.context) == ([b.name], 512)
            assert [each["state"] for each in model.status()["workers"]] == ["in use", "away"]
            assert f"Worker {a.name} " in caplog.text and "set by hand" in caplog.text
            a.start()
            wait_until(lambda: holders(model) == rpc)


@contextlib.contextmanager
def reply_whose_only_worker_died(path, worker_wait):
    with (
        machine("attic") as attic,
        llmrun.load(path, devices=["attic"], gpu_layers=-1, worker_wait=worker_wait) as model,
    ):
        next(stream := model.stream_completion("a", **SETTINGS))
        attic.kill()
        yield attic, model, stream


def test_where_nothing_fits_it_waits_for_the_worker_each_time(tiny_path, own_home, caplog):
    with reply_whose_only_worker_died(tiny_path, worker_wait=120) as (attic, model, stream):
        wait_until(lambda: model.status()["state"] == "waiting")
        attic.start()
        assert len(stream.reply().tokens) == 400 and "waits for up to 120 seconds" in caplog.text
        next(stream := model.stream_completion("b", **SETTINGS))
        attic.kill()
        wait_until(lambda: model.status()["state"] == "waiting")
        attic.start()
        assert len(stream.reply().tokens) == 400


def test_a_worker_that_stays_away_is_named(tiny_path, own_home):
    with reply_whose_only_worker_died(tiny_path, worker_wait=1.5) as (_, model, stream):
        with pytest.raises(llmrun.WorkerError, match=r"waited 1\.5 seconds for attic"):
            stream.reply()
        assert model.status()["state"] == "stopped"


def test_what_a_plan_chose_for_the_cpu_is_chosen_again_when_its_worker_is_lost(tiny_path):
    with running_worker() as worker:
        plan = llmrun.plan(tiny_path, context=256, rpc=worker.address, tensor_split=[1])
        with llmrun.load(plan) as model:
            assert "-t" in model.status()["plan"]["llama_server_flags"]
            worker.kill()
            model.complete("Hello", max_tokens=2)
            assert "-t" not in model.status()["plan"]["llama_server_flags"]
