import asyncio
import dataclasses
import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import llmrun
from llmrun.runtime.info import spec_of
from llmrun.runtime.local_model import busy_slots, render_chat, seconds_until_unload, token_pieces
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.replies import GREEDY, assert_same, rescorer

QUESTIONS = ["Why is the sky blue?", "Name three rivers.", "Write a haiku about rain.", "What is a prime number?"]
REPETITIVE = "one two three four " * 12


def test_it_answers(model):
    reply = model.chat("What is the capital of France?", temperature=0, max_tokens=12)
    assert "Paris" in str(reply)
    assert reply.usage.prompt_tokens == model.count_tokens("What is the capital of France?")
    assert reply.timings.decode_tokens_per_s > 0


def test_the_end_token_stops_a_reply_and_is_not_shown(model):
    reply = model.chat("Say only: hello", temperature=0, max_tokens=200)
    assert (reply.finish_reason, model.detokenize(reply.tokens)) == ("stop", reply.text + "<|im_end|>")


def test_streamed_equals_whole_and_a_seed_repeats(model):
    options = {"max_tokens": 20, "temperature": 1.5, "cache_prompt": False}
    first = model.chat(QUESTIONS[2], **options)
    assert "".join(model.stream(QUESTIONS[2], seed=first.seed, **options)) == first.text
    assert model.chat(QUESTIONS[2], seed=first.seed + 1, **options).text != first.text


def test_batched_from_threads_equals_alone(model):
    def ask(question):
        return model.chat(question, max_tokens=16, cache_prompt=False, **GREEDY)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, QUESTIONS))
    for question, reply in zip(QUESTIONS, together, strict=True):
        assert_same(reply, ask(question), rescorer(model, question, chat=True, **GREEDY))


@pytest.mark.slow
def test_two_cpu_threads_equal_one(model, model_path, monkeypatch):
    monkeypatch.delenv("OMP_THREAD_LIMIT")
    settings = {"max_tokens": 16, "cache_prompt": False, **GREEDY}
    with llmrun.load(model_path, context=1024, local=True, threads=2) as on_two:
        reply = on_two.chat(QUESTIONS[0], **settings)
    assert_same(reply, model.chat(QUESTIONS[0], **settings), rescorer(model, QUESTIONS[0], chat=True, **GREEDY))


def test_a_next_turn_reuses_the_last_and_equals_a_cold_run(model):
    messages = [{"role": "user", "content": "Name a colour."}]
    first = model.chat(messages, temperature=0, max_tokens=12)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And another?"}]
    warm, cold = (model.chat(messages, max_tokens=12, cache_prompt=reuse, **GREEDY) for reuse in (True, False))
    assert (warm.usage.cached_tokens, cold.usage.cached_tokens) == (first.usage.total_tokens - 1, 0)
    assert_same(warm, cold, rescorer(model, messages, chat=True, **GREEDY))


def test_asyncio_overlaps_streams_and_awaits_replies(model):
    order = []

    async def read(name):
        async with model.stream(name, max_tokens=24, ignore_eos=True) as stream:
            async for _ in stream:
                order.append(name)
        return await stream

    async def main():
        return await asyncio.gather(read("a"), read("b"), model.stream("c", max_tokens=3, ignore_eos=True))

    assert [reply.usage.completion_tokens for reply in asyncio.run(main())] == [24, 24, 3]
    assert order not in (sorted(order), sorted(order, reverse=True))


def test_choices_differ_and_the_first_is_the_plain_reply(tiny_path):
    with llmrun.load(tiny_path) as model:
        options = {"seed": 5, "max_tokens": 10, "ignore_eos": True}
        reply = model.complete("hello", n=20, **options)  # more than run at once
        assert len({choice.tokens for choice in reply.choices}) == 20
        assert (reply.tokens, reply.usage.completion_tokens) == (model.complete("hello", **options).tokens, 200)
        with pytest.raises(llmrun.ArgumentError, match="chunks"):
            iter(model.stream("hello", n=2))


def test_a_control_token_can_be_a_stop_string(model):
    options = {"logit_bias": {model.tokenize("<|im_start|>")[0]: 100}, "max_tokens": 3}
    replies = [model.complete("a", stop=stop, **options) for stop in ("<|im_start|>", [])]
    assert [(each.text, each.finish_reason, len(each.tokens)) for each in replies] == [
        ("", "stop", 1),
        ("", "length", 3),
    ]


def test_no_part_of_a_stop_string_is_streamed(model):
    stream = model.stream_completion(REPETITIVE.strip(), temperature=0, stop=["wo three f"], max_tokens=20)
    assert (list(stream), stream.reply().finish_reason) == ([" one", " t"], "stop")


@pytest.mark.parametrize("max_tokens", range(1, 13))
@pytest.mark.parametrize("phrase", ["😀", "한국어"])
def test_emoji_and_korean_stream_as_whole_characters(model, phrase, max_tokens):
    stream = model.stream_completion(phrase * 12, temperature=0, max_tokens=max_tokens, logprobs=True)
    pieces = list(stream)
    data = b"".join(each.bytes for each in stream.reply().logprobs)
    assert len(data) >= max_tokens and not data.isascii()
    assert "".join(pieces) == data.decode(errors="ignore")
    assert (phrase * 12).startswith("".join(pieces))


@pytest.mark.parametrize(
    "penalty",
    [
        {"repetition_penalty": 3},
        {"repeat_penalty": 3},
        {"frequency_penalty": 20},
        {"presence_penalty": 20},
        {"dry_multiplier": 1},
    ],
    ids=lambda penalty: next(iter(penalty)),
)
def test_each_penalty_breaks_a_loop_and_spares_its_neighbour(model, penalty):
    streams = [
        model.stream_completion(REPETITIVE.strip(), temperature=0, max_tokens=8, **each) for each in (penalty, {})
    ]
    penalised, plain = (stream.reply() for stream in streams)
    assert plain.text == " one two three four" * 2 != penalised.text
    sees_prompt = not penalty.keys() & {"frequency_penalty", "presence_penalty"}
    assert (penalised.tokens[:4] != plain.tokens[:4]) == sees_prompt


def test_bias_steers_the_draw_and_logprobs_stay_the_models(model):
    (token,) = model.tokenize(" banana")
    options = {"max_tokens": 1, "cache_prompt": False, **GREEDY}
    (plain,), (steered,) = (model.complete("The sky is", logit_bias=b, **options).logprobs for b in ({}, {token: 100}))
    assert (steered.text, steered.top) == (" banana", plain.top)
    assert steered.logprob < plain.top[-1].logprob <= plain.top[0].logprob == plain.logprob
    assert 0.05 < sum(math.exp(each.logprob) for each in plain.top) <= 1


def test_text_and_tokens_round_trip(model):
    text = " It 's , odd .\n\t😀 <|im_end|>"
    assert model.detokenize(model.tokenize(text)) == text
    assert len(model.tokenize("<|im_end|>")) == 1 < len(model.tokenize("<|im_end|>", parse_special=False))
    assert (model.tokenize(""), model.detokenize([])) == ([], "")


def test_a_prompt_that_does_not_fit_is_refused_and_max_tokens_is_clamped(tiny_path):
    with llmrun.load(tiny_path, context=256) as model:
        with pytest.raises(llmrun.ContextOverflowError, match=r"256 tokens.*1000 tokens"):
            model.complete([65] * 1000)
        reply = model.complete([65] * 250, max_tokens=10**6, ignore_eos=True)
        assert (len(reply.tokens), reply.finish_reason) == (6, "length")
        assert model.complete([65], max_tokens=0).tokens == ()


@pytest.mark.parametrize("template", ["{{ bos_token }}ab", "ab"])
@pytest.mark.slow
def test_there_is_exactly_one_bos(tmp_path, template):
    with llmrun.load(tiny.write("llama", tmp_path / "m.gguf", template)) as model:
        model.chat("", max_tokens=1)
        assert model.complete([tiny.BOS, *b"abc"], max_tokens=1).usage.cached_tokens == 3 == model.count_tokens("")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.chat("hi", temprature=0), "Did you mean 'temperature'"),
        (lambda m: m.chat("hi", temperature=math.nan), "temperature must be"),
        (lambda m: m.chat("hi", stop=[""]), "stop takes"),
        (lambda m: m.chat("hi", logit_bias={10**6: 1}), "no token 1000000"),
        (lambda m: m.complete([49152]), "no token 49152"),
        (lambda m: m.complete([-1]), "token id"),
        (lambda m: m.complete(""), "empty"),
        (lambda m: m.detokenize([10**6]), "no token"),
        (lambda m: m.tokenize("\udc00"), "surrogate"),
    ],
)
def test_bad_input_raises_and_the_engine_lives(model, call, message):
    pid = model.status()["pid"]
    with pytest.raises(llmrun.ArgumentError, match=message):
        call(model)
    assert model.tokenize("a") and model.status()["pid"] == pid


def test_every_way_of_leaving_a_stream_frees_its_slot(tiny_path):
    def cancel():
        next(stream := endless())
        stream.cancel()
        assert stream.reply().finish_reason == "cancelled" and stream.reply().text
        return stream

    def leave_block():
        with endless() as stream:
            return stream

    def drop():
        next(endless())

    def time_out():
        async def wait():
            await asyncio.wait_for(stream, 0.05)

        stream = endless()
        with pytest.raises(TimeoutError):
            asyncio.run(wait())
        return stream

    def endless():
        return model.stream_completion("a", ignore_eos=True)

    with llmrun.load(tiny_path, parallel=1, context=32768) as model:
        for leave in (cancel, leave_block, drop, time_out):
            kept = leave()
            wait_until(lambda: model.status()["requests"] == 0, 1)
            # With one slot, this would otherwise wait for 32,000 tokens.
            assert asyncio.run(within(10, model.stream_completion("b", max_tokens=1))).tokens
            del kept


async def within(seconds, stream):
    return await asyncio.wait_for(stream, seconds)


def test_a_rendered_chat_is_the_prompt_that_chat_sends(model):
    reply = model.chat("Hi", system="Be brief.", max_tokens=0, prompt_logprobs=True)
    assert render_chat(model, "Hi", system="Be brief.") == model.detokenize(each.id for each in reply.prompt_logprobs)
    with pytest.raises(llmrun.ArgumentError, match="temperature"):
        render_chat(model, "Hi", temperature=0)


def test_busy_slots_show_how_far_each_choice_has_come(model):
    assert busy_slots(model) == []
    with model.stream_completion([5, 6, 7], max_tokens=900, ignore_eos=True, cache_prompt=False) as stream:
        next(stream)
        (slot,) = busy_slots(model)
    assert (slot.prompt_tokens, slot.cached_tokens, slot.completion_tokens + slot.remaining_tokens) == (3, 0, 900)
    assert slot.computed_tokens == 3 + slot.completion_tokens - 1


def test_chunks_have_the_tokens_and_tokens_have_their_bytes(model):
    stream = model.stream("Hi", max_tokens=5)
    assert tuple(token for chunk in stream.chunks() for token in chunk.tokens) == stream.reply().tokens
    pieces = token_pieces(model, model.tokenize("<|im_end|>🦜"))
    assert (b"".join(pieces).decode(), len(pieces) > 2) == ("<|im_end|>🦜", True)


def test_an_info_leads_to_its_spec_and_stays_plain_data(model):
    info = model.info()
    assert round(spec_of(info).header.parameter_count / 1e6) == 135
    assert pickle.loads(pickle.dumps(info)) == info
    assert "_spec" not in json.dumps(dataclasses.asdict(info), default=str)


def test_the_time_until_an_unload_runs_from_the_last_request(model):
    assert seconds_until_unload(model) == math.inf
    model.keep_alive(1000)
    try:
        model.tokenize("a")
        assert 900 < seconds_until_unload(model) <= 1000
    finally:
        model.keep_alive(None)
