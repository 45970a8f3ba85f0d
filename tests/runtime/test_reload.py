from concurrent.futures import ThreadPoolExecutor

import pytest

import llmrun
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.replies import GREEDY

pytestmark = pytest.mark.slow

PROMPT = list(b"The quick brown fox jumps over the lazy dog")
OPTIONS = {"ignore_eos": True, **GREEDY}


def answer(model):
    return model.complete(PROMPT, max_tokens=12, **OPTIONS)


@pytest.fixture
def tiny_model(tiny_path):
    with llmrun.load(tiny_path, devices=[]) as model:
        yield model


def test_new_weights_and_adapters_never_meet_old_kv(tiny_model, tiny_path, tmp_path):
    old = answer(tiny_model)
    tiny_model.reload(lora=tiny.write_lora(tmp_path / "lora.gguf"))
    assert (adapted := answer(tiny_model)).usage.cached_tokens == 0
    assert adapted.tokens != old.tokens

    tiny_model.reload(other := tiny.write("hybrid", tmp_path / "other.gguf"), lora=[])
    with llmrun.load(other, devices=[]) as reference:
        assert answer(tiny_model).tokens == answer(reference).tokens != old.tokens
    assert tiny_model.name == "tiny"

    tiny.write("llama", tmp_path / "next.gguf").replace(other)
    tiny_model.reload()
    assert answer(tiny_model).tokens == old.tokens


def test_a_bad_file_is_refused_and_disturbs_nothing(tiny_model, tiny_path, tmp_path):
    old, pid, whole = answer(tiny_model), tiny_model.status()["pid"], tiny_path.read_bytes()
    contents = {
        "HTML": b"<html>",
        "truncated": whole[: len(whole) // 2],
        "can't load": whole[:-40],
        "pre-tokenizer": whole.replace(b"gpt-2", b"gpt-9"),
    }
    for message, content in contents.items():
        (bad := tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(llmrun.ModelError, match=message):
            tiny_model.reload(bad)
    with pytest.raises(llmrun.ModelError, match="not a LoRA adapter"):
        tiny_model.reload(lora=tiny_path)
    assert (tiny_model.status()["pid"], answer(tiny_model).tokens) == (pid, old.tokens)


def test_weights_that_do_not_fit_leave_the_old_ones_serving_and_the_queue_whole(tiny_path, model_path):
    with llmrun.load(tiny_path, devices=[], context=1024, memory={"CPU": "60M"}) as model:
        old = answer(model)
        model.pause()
        waiting = model.stream_completion(PROMPT, max_tokens=12, **OPTIONS)
        with pytest.raises(llmrun.ModelError, match="fit"):
            model.reload(model_path)
        assert model.status()["state"] == "ready"
        model.resume()
        assert waiting.reply().tokens == old.tokens


def test_running_requests_finish_first_and_queued_ones_get_the_new_template(tiny_model, tmp_path):
    other = tiny.write("llama", tmp_path / "other.gguf", template="{{ messages[0].content }}!", pair="zz")
    with ThreadPoolExecutor(1) as pool, tiny_model.stream_completion(PROMPT, **OPTIONS) as first:
        pid, reloaded = tiny_model.status()["pid"], pool.submit(tiny_model.reload, other)
        wait_until(lambda: tiny_model._supervisor.state.pending_controls)
        queued, by_ids = tiny_model.stream("hi", max_tokens=1), tiny_model.stream_completion(PROMPT)
        assert next(first) and tiny_model.status()["pid"] == pid
        first.cancel()
        reloaded.result()
    assert queued.reply().usage.prompt_tokens == 1 + len("hi!")
    with pytest.raises(llmrun.EngineError, match="other token ids"):
        by_ids.reply()


def test_a_paused_reply_goes_on_in_new_weights_if_it_can(tiny_model, tmp_path):
    stream = tiny_model.stream_completion(PROMPT, max_tokens=600, **OPTIONS)
    next(stream)
    tiny_model.pause()
    with pytest.raises(llmrun.BusyError, match="another vocabulary"):
        tiny_model.reload(tiny.write("llama", tmp_path / "foreign.gguf", pair="zz"))
    tiny_model.reload(tiny.write("llama", tmp_path / "trained.gguf", seed=1))
    tiny_model.resume()
    *before, last = stream.reply().logprobs
    cold = tiny_model.complete([*PROMPT, *(each.id for each in before)], max_tokens=1, cache_prompt=False, **OPTIONS)
    assert (len(before), last.logprob) == (599, pytest.approx(cold.logprobs[0].logprob, abs=0.02))


def test_a_reload_takes_its_workers_over(tiny_path, workers):
    with llmrun.load(tiny_path, rpc=workers[0].address, gpu_layers=-1) as model:
        old, stream = answer(model), model.stream_completion(PROMPT, **OPTIONS)
        model.reload(abort=True)
        assert (stream.reply().finish_reason, answer(model).tokens) == ("cancelled", old.tokens)
        assert model.memory()[workers[0].address].weights_bytes
