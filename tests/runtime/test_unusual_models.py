"""Models that llama.cpp treats unlike any others write the same with a cache, drafts and a batch as without."""

import random

import pytest

import llmrun
from tests.support import unusual


@pytest.mark.parametrize("write", [unusual.write_deepseek4, unusual.write_cogvlm])
@pytest.mark.slow
def test_forks_and_drafts_in_a_batch_match_cold_runs(tmp_path, write):
    rng = random.Random(0)
    start = list(rng.randbytes(150))
    # A reply of few different tokens repeats itself, so that drafts are made.
    options = {
        "max_tokens": 24,
        "seed": 1,
        "logit_bias": dict.fromkeys(b"abc", 50),
        "logprobs": True,
        "ignore_eos": True,
    }
    exact = {"flash_attention": "off", "cache_type_k": "f32", "cache_type_v": "f32"}
    with llmrun.load(write(tmp_path / "m.gguf"), context=1024, ubatch_size=32, draft_tokens=3, **exact) as model:
        first = model.complete(start, **options)
        prompts = [[*start, *first.tokens, *rng.randbytes(count)] for count in (3, 8, 20)]
        streams = [model.stream_completion(prompt, **options) for prompt in prompts]
        replies = [stream.reply() for stream in streams]
        status = model.status()
        assert 0 < status["draft_tokens_accepted"] < status["draft_tokens"]
        assert all(reply.usage.cached_tokens >= len(start) - 64 for reply in replies)
        for prompt, reply in zip([start, *prompts], [first, *replies], strict=True):
            cold = model.complete([*prompt, *reply.tokens], max_tokens=0, prompt_logprobs=True, cache_prompt=False)
            expected = [each.logprob for each in cold.prompt_logprobs[len(prompt) :]]
            assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=1e-3)
