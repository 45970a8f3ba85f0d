"""Through the official client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
LOOP = ("one two three four " * 12).strip()


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="second", max_retries=0) as client:
        yield client


def chat(client, messages=FRANCE, **options):
    return client.chat.completions.create(
        model="mini", messages=messages, **{"temperature": 0, "max_tokens": 8, **options}
    )


def test_a_whole_reply_has_its_usage_and_timings(client):
    chat(client)
    reply = chat(
        client, user="me", tools=[], response_format={"type": "text"}, max_tokens=None, max_completion_tokens=8
    )
    assert "Paris" in reply.choices[0].message.content
    assert (reply.model, reply.choices[0].finish_reason) == ("mini", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (37, 8, 45)
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.timings["cache_n"] == 36
    assert reply.timings["predicted_n"] == 8 and reply.timings["predicted_per_second"] > 0


def test_streamed_equals_whole(client):
    options = {"n": 2, "seed": 3, "temperature": 1.5, "max_tokens": 10, "logprobs": True, "top_logprobs": 2}
    options["extra_body"] = {"cache_prompt": False}
    whole = chat(client, **options)
    with client.chat.completions.stream(
        model="mini", messages=FRANCE, stream_options={"include_usage": True}, **options
    ) as s:
        chunks = [event.chunk for event in s if event.type == "chunk"]
        streamed = s.current_completion_snapshot
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert "".join(each.token for each in ours.logprobs.content) == theirs.message.content
        assert {len(each.top_logprobs) for each in ours.logprobs.content} == {2}
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1


def test_overlapping_streams_both_finish(client):
    def read(_):
        return list(chat(client, stream=True, max_tokens=20, extra_body={"ignore_eos": True}))[-1]

    with ThreadPoolExecutor(2) as pool:
        assert [(last.choices[0].finish_reason, last.timings["predicted_n"]) for last in pool.map(read, range(2))] == [
            ("length", 20)
        ] * 2


def test_completions_take_texts_and_tokens_with_stops_and_logprobs(client, model):
    def complete(prompt, **options):
        return client.completions.create(model="any", prompt=prompt, temperature=0, max_tokens=3, **options)

    both = complete([LOOP, LOOP + " one"], n=2, logprobs=1)
    assert [choice.text for choice in both.choices] == [" one two three"] * 2 + [" two three four"] * 2
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert (both.choices[1].logprobs.tokens, both.choices[1].logprobs.text_offset) == (
        [" one", " two", " three"],
        [0, 4, 8],
    )
    chunks = [chunk.choices[0] for chunk in complete(model.tokenize(LOOP), stream=True, stop="wo th")]
    assert [(chunk.text, chunk.finish_reason) for chunk in chunks] == [(" one", None), (" t", None), ("", "stop")]


@pytest.mark.parametrize(
    "penalty", ["repetition_penalty", "repeat_penalty", "frequency_penalty", "presence_penalty", "dry_multiplier"]
)
def test_each_penalty_takes_effect_on_both_routes(client, penalty):
    def texts(options):
        completion = client.completions.create(model="", prompt=LOOP, temperature=0, max_tokens=12, extra_body=options)
        asked = [{"role": "user", "content": f"Repeat this: {LOOP}"}]
        return completion.choices[0].text, chat(client, asked, max_tokens=24, extra_body=options).choices[
            0
        ].message.content

    assert all(on != off for on, off in zip(texts({penalty: 20}), texts({}), strict=True))


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400_with_both_counts(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"256 tokens.*1000 tokens") as caught:
        client.completions.create(model="", prompt=[100] * 1000, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "'custom'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}, "if": {}}}}}, "if"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"999999": 1}}, "999999"),
        ({"messages": "hi"}, "messages"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(client, options, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        chat(client, **options)
    assert caught.value.type == "invalid_request_error"


def test_models_and_keys(client):
    assert [model.id for model in client.models.list()] == ["small", "mini"]
    assert client.with_options(api_key="first").models.retrieve("mini").id == "mini"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="secon"))
