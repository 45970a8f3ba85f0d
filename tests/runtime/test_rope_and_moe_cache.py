"""RoPE scaling and the MoE cache, in real loads of tiny models."""

import pytest

import llmrun
from llmrun.config.units import MIB
from tests.support import tiny
from tests.support.plans import assert_as_planned
from tests.support.replies import GREEDY, assert_same, rescorer

pytestmark = pytest.mark.slow

SETTINGS = {"max_tokens": 8, "ignore_eos": True, **GREEDY}


def test_scaling_takes_a_prompt_past_the_trained_context(tmp_path):
    path = tiny.write("llama", tmp_path / "short.gguf", metadata={"llama.context_length": 64})
    long_prompt = "abc" * 60
    with llmrun.load(path, context=256) as model:
        unscaled = model.complete("abcdef", **SETTINGS)
        with pytest.raises(llmrun.ContextOverflowError):
            model.complete(long_prompt, **SETTINGS)
    with llmrun.load(path, context=0, rope_scaling="yarn", rope_scale=4, draft_model=path) as model:
        draft_options = model.load().recipe.draft.options
        assert (draft_options.context, draft_options.rope_scaling, draft_options.rope_scale) == (64, None, None)
        assert model.context == model.info().trained_context == 256
        assert len(model.complete(long_prompt, **SETTINGS).tokens) == 8
        assert model.complete("abcdef", **SETTINGS).logprobs[0].logprob != unscaled.logprobs[0].logprob


def test_a_model_without_rope_or_a_gpu_refuses_the_options(tmp_path):
    with pytest.raises(llmrun.ArgumentError, match="no RoPE"):
        llmrun.plan(tiny.write("recurrent", tmp_path / "mamba.gguf"), rope_scale=2)
    with pytest.raises(llmrun.ArgumentError, match="needs a GPU"):
        llmrun.plan(tiny.write("moe", tmp_path / "moe.gguf"), moe_cache_mib=1, devices=[])


def test_the_moe_cache_is_planned_and_changes_no_reply(tmp_path, workers):
    """A worker stands for the GPU. The cache holds about half of the experts, so some are evicted."""
    path = tiny.write("moe", tmp_path / "moe.gguf")
    plan = llmrun.plan(path, rpc=workers[0].address, tensor_overrides={"_exps": "CPU"}, moe_cache_mib=1, context=256)
    host, worker = plan.devices
    assert host.moe_cache_bytes == 0 and 0.9 * MIB < worker.moe_cache_bytes <= MIB
    with llmrun.load(plan) as model:
        assert_as_planned(plan, model)
        assert model.empty_device_cache() > worker.moe_cache_bytes
        reply = model.complete("hello there", **SETTINGS)
    with llmrun.load(path, context=256, devices=[]) as model:
        assert_same(reply, model.complete("hello there", **SETTINGS), rescorer(model, "hello there", **SETTINGS), 0.02)
