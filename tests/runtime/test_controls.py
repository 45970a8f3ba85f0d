import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import llmrun
from tests.support import tiny
from tests.support.processes import is_gone, running_worker, wait_until
from tests.support.replies import GREEDY, assert_same, rescorer

PROMPT = list(b"The quick brown fox jumps over the lazy dog")
OPTIONS = {"ignore_eos": True, **GREEDY}


@pytest.fixture(scope="module")
def loaded(tiny_path):
    with llmrun.load(tiny_path) as model:
        yield model


@pytest.fixture
def tiny_model(loaded):
    yield loaded
    loaded.pause("abort")
    loaded.resume()


def running(model, **settings):
    stream = model.stream_completion(PROMPT, **OPTIONS, **settings)
    next(stream)
    return stream


def cached(model):
    return model.complete(PROMPT, max_tokens=1).usage.cached_tokens


def test_a_flush_forgets_and_keeps_the_memory(tiny_model):
    cached(tiny_model)
    assert cached(tiny_model) == len(PROMPT) - 1
    before = [each.used_bytes for each in tiny_model.memory().values()]
    tiny_model.flush_cache()
    assert ([each.used_bytes for each in tiny_model.memory().values()], cached(tiny_model)) == (before, 0)


@pytest.mark.parametrize("control", ["flush_cache", "empty_device_cache", "unload", "reload"])
def test_a_control_refuses_while_a_request_runs(tiny_model, control):
    with running(tiny_model) as stream:
        with pytest.raises(llmrun.BusyError, match="busy with 1 request"):
            getattr(tiny_model, control)(timeout=0.05)
        assert next(stream)


def test_a_flush_waits_for_running_requests_and_holds_new_ones(tiny_model):
    with ThreadPoolExecutor(1) as pool, running(tiny_model) as first:
        flushed = pool.submit(tiny_model.flush_cache, timeout=60)
        wait_until(lambda: tiny_model._supervisor.state.pending_controls)
        second = tiny_model.stream_completion(PROMPT, max_tokens=1)
        first.cancel()
        flushed.result()
    assert second.reply().usage.cached_tokens == 0


@pytest.mark.parametrize("meanwhile", ["nothing", "empty_device_cache", "flush_cache", "unload", "reload"])
@pytest.mark.slow
def test_a_paused_stream_goes_on_with_the_same_text(tiny_model, meanwhile):
    settings = {"max_tokens": 600, **OPTIONS}
    stream = tiny_model.stream_completion(PROMPT, **settings)
    next(stream)
    tiny_model.pause("retract" if meanwhile == "flush_cache" else "in_place")
    getattr(tiny_model, meanwhile, int)()
    time.sleep(0.3)
    assert (tiny_model.status()["paused"], tiny_model.status()["requests"]) == (True, 1)
    tiny_model.resume()
    reply, reference = stream.reply(), tiny_model.complete(PROMPT, **settings)
    assert len(reply.tokens) == len(reply.logprobs) == 600
    assert tiny_model.detokenize(each for each in reply.tokens if each != tiny.BOS).startswith(reply.text)
    assert [each.id for each in reply.logprobs] == list(reply.tokens)
    assert_same(reply, reference, rescorer(tiny_model, PROMPT, **settings), tolerance=0.05)


def test_a_pause_in_place_keeps_the_cache_from_being_flushed_and_abort_ends_the_replies(tiny_model):
    stream = running(tiny_model)
    tiny_model.pause()
    with pytest.raises(llmrun.BusyError, match="retract"):
        tiny_model.flush_cache()
    tiny_model.pause("abort")
    assert stream.reply().finish_reason == "cancelled" and stream.reply().tokens
    tiny_model.flush_cache()
    with pytest.raises(ValueError, match="in_place, retract, abort"):
        tiny_model.pause("keep")


def test_memory_follows_the_device_cache(tiny_model):
    cached(tiny_model)
    before = tiny_model.memory().values()
    assert tiny_model.empty_device_cache() == sum(each.kv_bytes + each.compute_bytes for each in before) > 0
    assert tiny_model.empty_device_cache() == 0 and tiny_model.status()["emptied"]
    after = tiny_model.memory().values()
    assert [each.used_bytes for each in after] == [each.weights_bytes for each in before]
    assert all(each.available_bytes > 0 for each in after)
    assert cached(tiny_model) == len(PROMPT) - 1 and not tiny_model.status()["emptied"]
    assert [each.used_bytes for each in tiny_model.memory().values()] == [each.used_bytes for each in before]


def test_a_request_that_never_got_a_token_has_still_taken_the_memory_back(tiny_model):
    tiny_model.empty_device_cache()
    tiny_model.stream_completion([1] * 20000).cancel()
    assert not tiny_model.status()["emptied"]


@pytest.mark.parametrize("where", ["host", "worker"])
def test_emptying_gives_the_kv_back_to_the_system(model_path, where):
    with running_worker() as worker:
        placement = (
            {"rpc": worker.address, "devices": ["RPC0"], "gpu_layers": -1} if where == "worker" else {"devices": []}
        )
        with llmrun.load(model_path, context=4096, **placement) as model:
            holder = worker.child() if where == "worker" else psutil.Process(model.status()["pid"])
            kv_bytes = sum(each.kv_bytes for each in model.memory().values())
            reference = model.complete(PROMPT * 3, max_tokens=8, **OPTIONS)
            for _ in range(2):
                before = holder.memory_info().rss
                model.empty_device_cache()
                assert before - holder.memory_info().rss > 0.9 * kv_bytes
                reply = model.complete(PROMPT * 3, max_tokens=8, **OPTIONS)
                assert_same(reply, reference, rescorer(model_path, PROMPT * 3, **OPTIONS))
                assert reply.usage.cached_tokens == 3 * len(PROMPT) - 1


def test_idleness_empties_and_then_unloads(tiny_path):
    with llmrun.load(tiny_path, idle_empty=0.1, idle_unload=1.5) as model:
        pid, context = model.status()["pid"], model.context
        with running(model):
            time.sleep(0.3)
            assert not model.status()["emptied"]
        wait_until(lambda: model.status()["emptied"])
        wait_until(lambda: is_gone(pid))
        assert (model.status()["state"], model.memory(), model.empty_device_cache()) == ("unloaded", {}, 0)
        assert model.complete(PROMPT, max_tokens=1).tokens and model.context == context
