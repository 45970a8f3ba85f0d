import datetime
import math
import os
import re
import signal
from typing import Literal

import pydantic
import pytest

import llmrun
from tests.support import templates, tiny
from tests.support.replies import GREEDY, assert_same, rescorer


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    population_in_millions: int = pydantic.Field(ge=1, le=40)
    founded: datetime.date
    coast: bool | None


def weather(city: Literal["Oslo", "Lima"]):
    """Gives the weather in a city."""


def test_forms_hold_in_one_batch(model):
    asked, hot = "Largest city in Peru?", {"temperature": 1.5}
    streams = [
        model.stream(asked, schema=City, n=2, **hot),
        model.stream(asked, regex=r"\d{3}/[a-cé]{2}", **hot),
        model.stream_completion(asked, grammar='root ::= ("yes" | "no") "!"{1,2}', **hot),
        model.stream(asked, schema={"type": "object", "properties": {}, "additionalProperties": False}),
    ]
    city, code, word, empty = (each.reply() for each in streams)
    assert isinstance(city.value, City) and City.model_validate_json(city.choices[1].text)
    assert re.fullmatch(r"\d{3}/[a-cé]{2}", code.text) and re.fullmatch(r"(yes|no)!!?", word.text)
    assert (empty.value, empty.finish_reason) == ({}, "stop")
    with pytest.raises(llmrun.IncompleteError, match="max_tokens"):
        model.chat(asked, schema=City, max_tokens=2).value  # noqa: B018


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"regex": "(a"}, "regex"),
        ({"grammar": "root ::= other"}, "other"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, options, problem):
    with pytest.raises(llmrun.ArgumentError, match=problem):
        model.chat("Hi", **options)


def test_a_round_with_a_function_finds_the_first_request_in_the_cache(model):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    first = model.chat(messages, tools=[weather], tool_choice=weather, **GREEDY)
    (call,) = first.tool_calls
    assert (first.finish_reason, first.text, call.name, call.arguments) == (
        "tool_calls",
        "",
        "weather",
        {"city": "Oslo"},
    )
    messages += [first.message, call.result({"sky": "rain"})]
    second = model.chat(messages, tools=[weather], tool_choice="none", max_tokens=4)
    assert second.text and second.usage.cached_tokens >= first.usage.prompt_tokens
    assert model.count_tokens(messages, tools=[weather]) == second.usage.prompt_tokens


def test_forced_tokens_are_drafts_and_a_grammar_outlives_the_engine(tiny_path):
    options = {"regex": r"(The same words\. [a-z]){120}", **GREEDY}
    with llmrun.load(tiny_path, context=4096, draft_tokens=8, threads=1) as model:
        whole, stream = model.chat("Hi", **options), model.stream("Hi", **options)
        next(stream)
        os.kill(model.status()["pid"], signal.SIGKILL)
        assert re.fullmatch(options["regex"], stream.reply().text)
    assert whole.timings.draft_tokens_accepted > 0.7 * len(whole.tokens)

    def rescore(drawn, max_tokens):
        """A token is a byte here, so the rest of the pattern begins after as many characters."""
        rest = ("The same words. ?" * 120)[len(drawn) :].replace(".", r"\.").replace("?", "[a-z]")
        return rescorer(tiny_path, "Hi", chat=True, regex=rest, **GREEDY)(drawn, max_tokens)

    assert_same(stream.reply(), whole, rescore)


@pytest.mark.slow
def test_a_control_token_that_is_a_marker_reaches_the_reader(tmp_path):
    source = templates.source("named").replace("[CALL]", "<s>")
    with llmrun.load(tiny.write("llama", tmp_path / "m.gguf", source), context=2048) as model:
        reply = model.chat("Hi", tools=[weather], tool_choice=weather, reasoning=False, logit_bias={tiny.BOS: 99})
    assert reply.tokens[0] == tiny.BOS and reply.tool_calls[0].arguments["city"] in ("Oslo", "Lima")


def test_a_form_may_spell_a_control_token(model):
    assert model.chat("Hi", regex=r"a<\|im_start\|>bc", max_tokens=40).text == "a<|im_start|>bc"


def test_a_prompts_logprobs_are_those_that_its_tokens_had_as_a_reply(model):
    start = model.tokenize("Once upon a time")
    reply = model.complete(start, max_tokens=80, ignore_eos=True, logprobs=True, seed=1)
    first, *rest = model.complete([*start, *reply.tokens], max_tokens=0, prompt_logprobs=True).prompt_logprobs
    assert math.isnan(first.logprob) and [each.id for each in rest] == [*start[1:], *reply.tokens]
    assert [each.logprob for each in rest[-80:]] == pytest.approx([each.logprob for each in reply.logprobs], abs=0.5)
