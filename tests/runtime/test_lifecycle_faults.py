"""Reloads, replaced files and controls that meet a fault, with real engines and workers."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from benchmarks.machines import machine

import llmrun
from llmrun.runtime import model_spec
from llmrun.runtime.lifecycle import failover
from llmrun.runtime.loading.engine_client import EngineClient
from tests.support import tiny
from tests.support.processes import is_gone, wait_until
from tests.support.replies import GREEDY

pytestmark = pytest.mark.slow

PROMPT = list(b"The quick brown fox")
ENDLESS = {"ignore_eos": True, **GREEDY}
NEW_TEMPLATE = "{{ messages[0].content }}!"


def endless_reply(model):
    stream = model.stream_completion(PROMPT, **ENDLESS)
    next(stream)
    return stream


def wait_for_tokens_after_failover(model):
    wait_until(lambda: (status := model.status())["recoveries"] and status["state"] == "ready")
    made = model.status()["completion_tokens"]
    wait_until(lambda: model.status()["completion_tokens"] > made + 5)


def first_tokens(model):
    return model.complete(PROMPT, max_tokens=12, **ENDLESS).tokens


@pytest.fixture(scope="module")
def reference(tiny_path):
    with llmrun.load(tiny_path, devices=[]) as model:
        yield model


@pytest.fixture
def served_path(tmp_path):
    return tiny.write("llama", tmp_path / "f.gguf")


def replace_file(path):
    tiny.write("llama", path.with_name("next.gguf"), template=NEW_TEMPLATE, seed=1).replace(path)


@pytest.mark.parametrize("is_reload_first", [True, False])
def test_a_reply_that_loses_a_worker_ends_on_the_old_weights(tiny_path, reference, tmp_path, is_reload_first):
    other = tiny.write("llama", tmp_path / "other.gguf", seed=1)
    with (
        machine(None) as a,
        machine(None) as b,
        ThreadPoolExecutor(1) as threads,
        llmrun.load(tiny_path, rpc=[a.name, b.name], devices=["RPC0", "RPC1"], tensor_split=[1, 1]) as model,
    ):
        with endless_reply(model) as stream:
            if not is_reload_first:
                b.kill()
            reloaded = threads.submit(model.reload, other)
            wait_until(lambda: model._supervisor.state.pending_controls)
            b.kill()
            wait_for_tokens_after_failover(model)
            assert not reloaded.done()
        reloaded.result()
        assert first_tokens(model) != first_tokens(reference)
    *before, last = stream.reply().logprobs
    on_old_weights = reference.complete([*PROMPT, *(each.id for each in before)], max_tokens=1, **ENDLESS)
    assert last.logprob == pytest.approx(on_old_weights.logprobs[0].logprob, abs=0.02)


def test_a_file_that_was_replaced_loads_whole_after_an_unload(served_path, reference):
    with llmrun.load(served_path, devices=[]) as model:
        old_length = model.count_tokens("hi")
        replace_file(served_path)
        assert (first_tokens(model), model.count_tokens("hi")) == (first_tokens(reference), old_length)
        model.unload()
        assert model.chat("hi", max_tokens=1).usage.prompt_tokens == 1 + len("hi!") != old_length
        assert first_tokens(model) != first_tokens(reference)
        assert model.info().chat_template == NEW_TEMPLATE


def test_a_reply_fails_by_name_where_its_file_was_replaced_before_a_crash(served_path):
    with llmrun.load(served_path, devices=[]) as model:
        stream = endless_reply(model)
        tiny.write("hybrid", served_path.with_name("next.gguf"), template=NEW_TEMPLATE).replace(served_path)
        os.kill(model.status()["pid"], signal.SIGKILL)
        with pytest.raises(llmrun.ModelError, match=r"f\.gguf has changed"):
            stream.reply()
        assert model.chat("hi", max_tokens=1).usage.prompt_tokens == 1 + len("hi!")


def test_a_file_that_is_replaced_during_the_load_loads_whole(served_path, monkeypatch):
    def replace_and_start(engine, *arguments):
        monkeypatch.setattr(EngineClient, "__init__", start)
        replace_file(served_path)
        start(engine, *arguments)

    start = EngineClient.__init__
    monkeypatch.setattr(EngineClient, "__init__", replace_and_start)
    with llmrun.Pool(served_path, devices=[]) as pool:
        assert pool.get().chat("hi", max_tokens=1).usage.prompt_tokens == 1 + len("hi!")


def test_a_file_that_became_unreadable_is_named_until_a_sound_one_is_back(served_path):
    with llmrun.Pool(served_path, devices=[]) as pool:
        served_path.write_bytes(b"<html>")
        with pytest.raises(llmrun.ModelError, match=r"has changed.*HTML"):
            pool.get().load()
        replace_file(served_path)
        assert first_tokens(pool.get())


def test_no_template_renders_on_the_supervisors_thread(served_path, monkeypatch):
    def note_thread(*arguments):
        threads.append(threading.current_thread().name)
        return build(*arguments)

    threads = []
    build = model_spec.build_chat_prompt
    monkeypatch.setattr(model_spec, "build_chat_prompt", note_thread)
    with llmrun.Pool(served_path, devices=[]) as pool:
        replace_file(served_path)
        pool.get().chat("hi", max_tokens=1)
    assert threads == [threading.current_thread().name, "llmrun_job"]


def test_controls_while_it_waits_for_a_worker_mean_what_they_do_when_it_is_ready(tiny_path, own_home):
    with machine("attic") as attic, llmrun.load(tiny_path, devices=["attic"], gpu_layers=-1, context=2048) as model:
        stream = endless_reply(model)
        attic.kill()
        wait_until(lambda: model.status()["state"] == "waiting")
        with pytest.raises(llmrun.BusyError, match="busy with 1 request"):
            model.reload(timeout=0)
        model.pause(empty_device_cache=True)
        assert model.status()["emptied"]
        attic.start()
        wait_until(lambda: model.status()["state"] == "ready")
        assert [each.kv_bytes for each in model.memory().values() if each.kv_bytes] == []
        model.resume()
        attic.kill()
        wait_until(lambda: model.status()["state"] == "waiting")
        with ThreadPoolExecutor(1) as threads:
            unloaded = threads.submit(model.unload, timeout=30)
            wait_until(lambda: model._supervisor.state.pending_controls)
            stream.cancel()
        assert (unloaded.result(), model.status()["state"]) == (None, "unloaded")


def test_a_worker_whose_memory_is_taken_is_waited_for_and_its_holder_named(tiny_path, own_home, monkeypatch):
    monkeypatch.setattr(failover, "_STOPPED_PROBE_S", 0.2)
    options = {"devices": ["attic"], "gpu_layers": -1, "context": 32768, "ubatch_size": 32}
    with machine("attic", "--memory", "100M"), llmrun.Pool(tiny_path, worker_wait=1, **options) as pool:
        model = pool.get()
        model.load()
        model.unload()
        with llmrun.load(tiny_path, **options):
            with pytest.raises(
                llmrun.WorkerError, match=r"waited 1 seconds for more room on attic.*: \S+ holds \d+.* MiB"
            ):
                first_tokens(model)
            assert not pool.ready
        wait_until(lambda: model.status()["state"] == "ready")
        assert pool.ready and first_tokens(model)


def test_a_failover_does_not_wait_for_another_models_load(tiny_path, served_path, monkeypatch):
    def start_slowly(engine, load, *callbacks):
        if load.relay.purpose == "f":
            is_loading.set()
            may_load.wait(120)
        start(engine, load, *callbacks)

    is_loading = threading.Event()
    may_load = threading.Event()
    start = EngineClient.__init__
    monkeypatch.setattr(EngineClient, "__init__", start_slowly)
    with llmrun.Pool([tiny_path, served_path], devices=[]) as pool, endless_reply(first := pool.get("tiny")):
        try:
            second = pool.get("f").stream_completion(PROMPT, max_tokens=1)
            assert is_loading.wait(60)
            os.kill(first.status()["pid"], signal.SIGKILL)
            wait_for_tokens_after_failover(first)
            assert pool.get("f").status()["state"] == "loading"
        finally:
            may_load.set()
        assert second.reply().tokens and first.status()["state"] == "ready"


def test_a_closed_model_leaves_no_thread(tiny_path):
    before = set(threading.enumerate())
    with llmrun.load(tiny_path, devices=[], idle_unload=1000) as model:
        pid = model.status()["pid"]
    assert is_gone(pid) and model.status()["state"] == "closed"
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert model.status()["state"] == "closed"


def test_a_plain_worker_that_has_never_answered_a_load_is_not_tried_again(tiny_path, caplog):
    with machine(None) as worker, llmrun.Pool(tiny_path, rpc=worker.name) as pool:
        worker.kill()
        with pytest.raises(llmrun.WorkerError, match=worker.name):
            pool.get().load()
    assert "again" not in caplog.text
