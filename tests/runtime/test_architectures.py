"""The cache and the scheduler against each kind of memory that llama.cpp has."""

import contextlib
import functools
import random
import time

import pytest

import llmrun
from tests.support import tiny
from tests.support.replies import GREEDY, assert_same, rescorer

OPTIONS = {"ignore_eos": True, **GREEDY}


@pytest.fixture(scope="module", params=tiny.KINDS)
def load(request, tmp_path_factory):
    path = tiny.write(request.param, tmp_path_factory.mktemp("kind") / "m.gguf")
    options = {"context": 256, "parallel": 4, "batch_size": 64, "ubatch_size": 8, "threads": 1}
    return functools.partial(llmrun.load, path, **options)


@pytest.fixture(scope="module")
def small_pool(load):
    with load(spec="off") as model:
        yield model


def cold(model, prompt, max_tokens):
    return model.complete(prompt, max_tokens=max_tokens, cache_prompt=False, **OPTIONS)


def assert_same_as_cold(reply, model, prompt, max_tokens):
    assert_same(reply, cold(model, prompt, max_tokens), rescorer(model, prompt, **OPTIONS), tolerance=0.05)


def test_prompts_with_a_common_start_match_a_cold_run(small_pool):
    prompts = [[*b"The quick brown fox jumps over the lazy dog ", *end] for end in (b"and runs", b"but stops", b"and")]
    warm = [small_pool.complete(prompt, max_tokens=30, **OPTIONS) for prompt in prompts]
    for prompt, reply in zip(prompts, warm, strict=True):
        assert_same_as_cold(reply, small_pool, prompt, 30)


def test_a_next_turn_reuses_all_of_the_last(small_pool):
    first = small_pool.complete(list(b"Once upon a time there was"), max_tokens=30, **OPTIONS)
    prompt = [*b"Once upon a time there was", *first.tokens, *b" and then"]
    second = small_pool.complete(prompt, max_tokens=20, **OPTIONS)
    assert second.usage.cached_tokens == first.usage.total_tokens - 1
    assert_same_as_cold(second, small_pool, prompt, 20)


@pytest.mark.slow
def test_a_crowd_far_larger_than_the_pool_waits_and_is_right(small_pool):
    rng = random.Random(0)
    start = list(rng.randbytes(60))
    prompts = [start[: rng.randrange(60)] + list(rng.randbytes(10)) for _ in range(12)]
    streams = [small_pool.stream_completion(prompt, max_tokens=100, **OPTIONS) for prompt in prompts]
    for prompt, reply in zip(prompts, [stream.reply() for stream in streams], strict=True):
        assert len(reply.tokens) == 100
        assert_same_as_cold(reply, small_pool, prompt, 100)


@pytest.mark.slow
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
        assert_same_as_cold(reply, small_pool, prompt, len(reply.tokens))


@pytest.mark.parametrize("dropped", [3, 74], ids=["the reply's end", "the reply and the prompt's end"])
def test_a_next_turn_that_differs_reuses_nearly_all_that_is_the_same(small_pool, dropped):
    small_pool.flush_cache()
    start = list(random.Random(2).randbytes(60))
    same = [*start, *small_pool.complete(start, max_tokens=70, **OPTIONS).tokens][:-dropped]
    small_pool.complete([7] * 100, max_tokens=2)  # it may take the cells that have left the window
    second = small_pool.complete([*same, *b"and then"], max_tokens=10, **OPTIONS)
    assert second.usage.cached_tokens >= len(same) - 8
    assert_same_as_cold(second, small_pool, [*same, *b"and then"], 10)


def test_requests_at_once_share_a_start_that_none_has_computed_yet(small_pool):
    small_pool.pause()
    prompts = [[*random.Random(3).randbytes(140), end, end] for end in range(4)]
    streams = [small_pool.stream_completion(prompt, max_tokens=10, **OPTIONS) for prompt in prompts]
    small_pool.resume()
    replies = [stream.reply() for stream in streams]
    assert [reply.usage.cached_tokens for reply in replies[1:]] == [140] * 3
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same_as_cold(reply, small_pool, prompt, 10)


def test_an_emptied_cache_comes_back_from_the_disk(small_pool):
    prompts = [[*random.Random(4).randbytes(50), *[end] * 20] for end in range(2)]
    before = [small_pool.complete(prompt, max_tokens=10, **OPTIONS) for prompt in prompts]
    assert small_pool.empty_device_cache()
    for prompt, reference in zip(prompts[::-1], before[::-1], strict=True):
        reply = small_pool.complete(prompt, max_tokens=10, **OPTIONS)
        assert reply.usage.cached_tokens >= 62
        assert_same(reply, reference, rescorer(small_pool, prompt, **OPTIONS), tolerance=0.05)


@pytest.mark.slow
def test_a_random_mix_of_requests_and_controls_hangs_none_and_leaks_no_cell(small_pool):
    rng, start, opened = random.Random(5), list(random.Random(6).randbytes(120)), []

    def submit():
        prompt = start[: rng.randrange(120)] + list(rng.randbytes(rng.randint(1, 20)))
        opened.append((prompt, small_pool.stream_completion(prompt, max_tokens=100, n=rng.randint(1, 2), **OPTIONS)))

    actions = [
        *[submit] * 6,
        lambda: opened and rng.choice(opened[-6:])[1].cancel(),
        lambda: small_pool.flush_cache(timeout=rng.choice([0, 0.05])),
        lambda: small_pool.empty_device_cache(timeout=rng.choice([0, 0.05])),
        lambda: small_pool.pause(rng.choice(["in_place", "retract"]), empty_device_cache=rng.random() < 0.5),
        *[small_pool.resume] * 2,
    ]
    for turn in range(40):
        with contextlib.suppress(llmrun.BusyError):
            rng.choice(actions)()
        time.sleep(rng.choice([0, 0.01]))
        if turn % 20 == 10:
            small_pool.pause() if turn < 20 else small_pool.resume()
            small_pool.reload()
    small_pool.resume()
    for prompt, reply in [(prompt, stream.reply()) for prompt, stream in opened]:
        if reply.finish_reason != "cancelled":
            assert len(reply.tokens) == len(reply.logprobs) == 100
            assert_same_as_cold(reply, small_pool, prompt, 100)
    assert small_pool.status()["requests"] == 0
    assert cold(small_pool, [9] * 250, 6).usage.total_tokens == 256  # it needs every cell but one


@pytest.mark.parametrize("drafter", ["lookup", "model"])
@pytest.mark.slow
def test_speculation_changes_no_reply(small_pool, load, drafter):
    rng = random.Random(7)
    prompts = [list(rng.randbytes(rng.randint(5, 60))) for _ in range(6)]
    # Lookup needs repetition. The model drafts for itself, but is wrong where a draft repeats a penalised token.
    skew = {"logit_bias": dict.fromkeys(b"abcd", 50)}
    if drafter == "model":
        skew = {"logit_bias": dict.fromkeys(b"abcdefghijkl", 50), "frequency_penalty": 0.5}
    options = {"max_tokens": 100, **skew, **OPTIONS, "top_logprobs": 100}
    with load(draft_tokens=3, draft_model=load.args[0] if drafter == "model" else None) as model:
        replies = [model.complete(prompts[0], **options)]
        model.empty_device_cache()
        replies += [stream.reply() for stream in [model.stream_completion(each, **options) for each in prompts]]
        status = model.status()
    assert 0 < status["draft_tokens_accepted"] < status["draft_tokens"] == sum(r.timings.draft_tokens for r in replies)
    for prompt, reply in zip([prompts[0], *prompts], replies, strict=True):
        plain = small_pool.complete(prompt, cache_prompt=False, **options)
        assert_same(reply, plain, rescorer(small_pool, prompt, **options), tolerance=0.05, settings=options)
