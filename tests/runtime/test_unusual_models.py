"""Models that llama.cpp treats unlike any others run all the same."""

import random

import gguf
import pytest

import llmrun
from llmrun.store.synthetic_gguf import LlamaShape, write_llama
from tests.support import unusual


@pytest.mark.parametrize(
    "write",
    [
        unusual.write_deepseek4,
        unusual.write_deepseek41,
        unusual.write_inkling2,
        unusual.write_cogvlm,
        unusual.write_plamo2,
        unusual.write_dots3note,
        unusual.write_qwen3_with_classifier,
    ],
)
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
        model.pause()
        streams = [model.stream_completion(prompt, **options) for prompt in prompts]
        model.resume()
        replies = [stream.reply() for stream in streams]
        status = model.status()
        assert 0 < status["draft_tokens_accepted"] < status["draft_tokens"]
        assert all(reply.usage.cached_tokens >= len(start) - 64 for reply in replies)
        for prompt, reply in zip([start, *prompts], [first, *replies], strict=True):
            cold = model.complete([*prompt, *reply.tokens], max_tokens=0, prompt_logprobs=True, cache_prompt=False)
            expected = [each.logprob for each in cold.prompt_logprobs[len(prompt) :]]
            assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_minimax_m3_gets_sparse_attention_with_one_slot_and_a_note_otherwise(tmp_path):
    path = unusual.write_minimax_m3(tmp_path / "m.gguf")
    alone, usual = (llmrun.plan(path, context=1024, parallel=parallel) for parallel in (1, None))
    assert (alone.parallel, alone.spare_sequences, usual.parallel) == (1, 0, 8)
    assert ["dense attention" in " ".join(plan.notes) for plan in (alone, usual)] == [False, True]


def test_a_model_without_a_tokenizer_takes_token_ids_and_refuses_text(tmp_path):
    path = tmp_path / "m.gguf"
    shape = LlamaShape(blocks=1, width=64, hidden=64, heads=2, kv_heads=2, head_size=32, vocabulary=300)
    write_llama(path, shape, lambda name, row_length: gguf.GGMLQuantizationType.F32)
    with llmrun.load(path, context=256) as model:
        reply = model.complete([1, 2, 3], max_tokens=4, logprobs=True, dry_multiplier=0.8)
        assert (len(reply.tokens), reply.text) == (4, "")
        for use in (lambda: model.complete("Hi"), lambda: model.tokenize("Hi"), lambda: model.detokenize([1])):
            with pytest.raises(llmrun.ArgumentError, match="no tokenizer"):
                use()
        assert model.status()["recoveries"] == 0
