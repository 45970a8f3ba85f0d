"""A model's own head drafts with no flags, wherever the model runs, and changes no reply."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import llmrun
from llmrun.engine.pipeline.warm_up import DEPTH_VARIABLE
from tests.support import tiny, tiny_heads
from tests.support.plans import assert_as_planned
from tests.support.processes import running_worker
from tests.support.replies import assert_same, rescorer

pytestmark = pytest.mark.slow

# With `cache_prompt` off, n-gram lookup doesn't see other requests, and so short a reply hardly repeats itself.
SETTINGS = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 3, "top_logprobs": 5, "cache_prompt": False}
PROMPTS = [f"{number} " + "The tide comes in. " * number + "Lb<j" for number in range(1, 5)]
NAMES = {"assistant": "Gemma 4 MTP head", "eagle3": "EAGLE-3 head", "dflash": "DFlash head"}


def assert_drafted_and_unchanged(reply, prompt, plain):
    assert reply.timings.draft_tokens_accepted >= 8
    assert_same(reply, plain.complete(prompt, **SETTINGS), rescorer(plain, prompt, **SETTINGS), tolerance=0.05)


@pytest.mark.parametrize("kind", tiny_heads.KINDS)
def test_a_head_is_found_and_planned_and_changes_no_reply_here_or_over_workers(kind, tmp_path, workers, monkeypatch):
    monkeypatch.setenv(DEPTH_VARIABLE, "3")
    path = tiny_heads.write(kind, tmp_path)
    split = {"rpc": [worker.address for worker in workers], "tensor_split": [2, 3], "ubatch_size": 32}
    with llmrun.load(path, context=1024, spec="off", local=True) as plain, ThreadPoolExecutor(3) as users:
        assert plain.status()["plan"]["drafter"] is None
        for placement in ({"local": True}, split):
            plan = llmrun.plan(path, context=1024, draft_tokens=3, **placement)
            assert plan.drafter == NAMES.get(kind, "MTP head") and plan.draft_device == plan.devices[-1].name
            with llmrun.load(plan) as model:
                assert_as_planned(plan, model)
                replies = [model.complete(PROMPTS[0], **SETTINGS)]
                crowd = users.map(lambda prompt: model.complete(prompt, **SETTINGS), PROMPTS[1:])
                model.pause()
                model.empty_device_cache()
                model.resume()
                for prompt, reply in zip(PROMPTS, [*replies, *crowd], strict=True):
                    assert_drafted_and_unchanged(reply, prompt, plain)
                assert model.status()["recoveries"] == 0


def test_a_head_drafts_on_after_its_worker_is_lost(tmp_path):
    path = tiny_heads.write("mtp", tmp_path)
    settings = SETTINGS | {"max_tokens": 900}
    with running_worker() as worker, llmrun.load(path, context=1024, spec="off", local=True) as plain:
        placement = {"rpc": worker.address, "memory": {"CPU": "600M"}}
        with llmrun.load(
            path, context=1024, draft_tokens=3, layers={"CPU": 2, worker.address: 3}, **placement
        ) as model:
            next(stream := model.stream_completion(PROMPTS[0], **settings))
            model.pause()
            worker.kill()
            with running_worker(worker.address):
                model.resume()
                reply = stream.reply()
                assert model.status()["recoveries"] == 1 and model.status()["plan"]["drafter"] == "MTP head"
        assert reply.timings.draft_tokens_accepted > 200
        assert_same(reply, plain.complete(PROMPTS[0], **settings), rescorer(plain, PROMPTS[0], **settings), 0.05)


def test_gemma_4s_head_drafts_in_a_pool_that_idle_chats_have_filled(tmp_path):
    with llmrun.load(tiny_heads.write("assistant", tmp_path), context=256, draft_tokens=3, local=True) as model:
        for letter in "abcd":
            model.complete(letter * 90, **SETTINGS | {"max_tokens": 60, "cache_prompt": True})
        assert model.status()["recoveries"] == 0 and model.status()["plan"]["drafter"]


def test_a_head_that_would_cost_context_is_left_out_with_the_reason_unless_it_is_named(tmp_path):
    path = tiny_heads.write("eagle3", tmp_path)
    plain = llmrun.plan(path, draft_model="none", local=True, ubatch_size=64)
    assert plain.drafter is None and not plain.notes
    tight = {"memory": {"CPU": plain.devices[0].used_bytes + 2**16}, "local": True, "ubatch_size": 64}
    plan = llmrun.plan(path, **tight)
    assert (plan.drafter, plan.context) == (None, plain.context)
    assert "EAGLE-3 head is left out, since it would shorten the context from 4096" in plan.notes[-1]
    named = llmrun.plan(path, draft_model=tiny_heads.head_path("eagle3", path), **tight)
    assert named.drafter == "EAGLE-3 head" and named.context < plain.context


def test_a_head_of_another_model_is_passed_over_or_refused_by_name(tmp_path):
    head = tiny_heads.head_path("eagle3", tiny_heads.write("eagle3", tmp_path / "other"))
    path = tiny.write("llama", tmp_path / "tiny-F32.gguf")
    shutil.copy(head, tmp_path)
    assert llmrun.plan(path, local=True).drafter is None
    with pytest.raises(llmrun.ModelError, match=r"can't draft for tiny-F32.*width 128.*width 64"):
        llmrun.load(path, draft_model=head)


def test_a_head_on_which_llama_cpp_aborts_costs_only_itself(tmp_path):
    """Gemma 3's graph doesn't give out its blocks' inputs."""
    head = tiny_heads.head_path("eagle3", tiny_heads.write("eagle3", tmp_path / "other"))
    shutil.copy(head, tmp_path)
    path = tiny_heads.write_gemma3(tmp_path / "tiny-F32.gguf")
    with llmrun.load(path, context=256, local=True) as model:
        assert len(model.complete("Hello", max_tokens=5, ignore_eos=True).tokens) == 5
        assert "EAGLE-3 head is left out, since llama.cpp fails on it" in model.status()["plan"]["notes"][-1]
