"""The cache and the scheduler against each kind of memory that llama.cpp has."""

import random

import pytest

import llmrun
from tests.support import tiny
from tests.support.replies import GREEDY, assert_same

OPTIONS = {"ignore_eos": True, **GREEDY}


@pytest.fixture(scope="module", params=tiny.KINDS)
def small_pool(request, tmp_path_factory):
    path = tiny.write(request.param, tmp_path_factory.mktemp("kind") / "m.gguf")
    # On a GPU, rounding sends a token to another of the random experts now and then, which no tolerance covers.
    devices = [] if request.param == "moe" else None
    with llmrun.load(path, devices=devices, context=256, parallel=4, batch_size=64, ubatch_size=8) as model:
        yield model


def cold(model, prompt, max_tokens):
    return model.complete(prompt, max_tokens=max_tokens, cache_prompt=False, **OPTIONS)


def test_prompts_with_a_common_start_match_a_cold_run(small_pool):
    prompts = [[*b"The quick brown fox jumps over the lazy dog ", *end] for end in (b"and runs", b"but stops", b"and")]
    warm = [small_pool.complete(prompt, max_tokens=30, **OPTIONS) for prompt in prompts]
    for prompt, reply in zip(prompts, warm, strict=True):
        assert_same(reply, cold(small_pool, prompt, 30), tolerance=0.05)


def test_a_next_turn_reuses_all_of_the_last(small_pool):
    first = small_pool.complete(list(b"Once upon a time there was"), max_tokens=30, **OPTIONS)
    prompt = [*b"Once upon a time there was", *first.tokens, *b" and then"]
    second = small_pool.complete(prompt, max_tokens=20, **OPTIONS)
    assert second.usage.cached_tokens == first.usage.total_tokens - 1
    assert_same(second, cold(small_pool, prompt, 20), tolerance=0.05)


def test_a_crowd_far_larger_than_the_pool_waits_and_is_right(small_pool):
    rng = random.Random(0)
    start = list(rng.randbytes(60))
    prompts = [start[: rng.randrange(60)] + list(rng.randbytes(10)) for _ in range(12)]
    streams = [small_pool.stream_completion(prompt, max_tokens=100, **OPTIONS) for prompt in prompts]
    for prompt, reply in zip(prompts, [stream.reply() for stream in streams], strict=True):
        assert len(reply.tokens) == 100
        assert_same(reply, cold(small_pool, prompt, 100), tolerance=0.05)


def test_branching_conversations_in_a_churning_pool_match_cold_runs(small_pool):
    rng, histories, done = random.Random(1), [[tiny.BOS]], []
    for _ in range(25):
        starts = [rng.choice(histories[-8:]) for _ in range(rng.randint(1, 6))]
        prompts = [start[: rng.randint(1, 150)] + list(rng.randbytes(rng.choice([0, 5, 40]))) for start in starts]
        streams = [small_pool.stream_completion(p, max_tokens=rng.choice([1, 3, 25]), **OPTIONS) for p in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            done.append((prompt, stream.reply()))
            histories.append([*prompt, *stream.reply().tokens])
    for prompt, reply in done:
        assert_same(reply, cold(small_pool, prompt, len(reply.tokens)), tolerance=0.05)
