"""Reasoning, text and two calls in one reply, through each client. No model here writes that, so a script does."""

import json

import anthropic
import ollama
import openai
import pydantic
import pytest

from llmrun.outputs import Chunk, ToolCallPiece
from llmrun.server.anthropic.replies import MessageFormat
from llmrun.server.openai.responses_replies import ResponsesFormat
from tests.support.scripted_server import SCRIPT

F = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
HI = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
ARGUMENTS = ['{"a": "Oslo"}', "{}"]


def assert_came_back_whole(prompt):
    assert f"{SCRIPT}<|done|><|turn|>tool\nRain<|done|><|turn|>tool\nRain<|done|>" in prompt


def conforms(value):
    """The clients build their objects without checking them."""
    return pydantic.TypeAdapter(type(value)).validate_python(value.to_dict(warnings=False))


def test_chat_completions(scripted):
    chat, tools = (
        openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="-").chat.completions,
        [{"type": "function", "function": F}],
    )
    with chat.stream(tools=tools, **HI) as stream:
        chunks = [conforms(event.chunk) for event in stream if event.type == "chunk"]
    pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
    assert [(each.index, each.function.name) for each in pieces if each.id] == [(0, "f"), (1, "f")] and len(pieces) > 8
    for choice in (stream.get_final_completion().choices[0], conforms(chat.create(tools=tools, **HI)).choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Both.",
            "One moment.",
            "tool_calls",
        )
        assert [each.function.arguments for each in message.tool_calls] == ARGUMENTS
        results = [{"role": "tool", "tool_call_id": each.id, "content": "Rain"} for each in message.tool_calls]
        chat.create(model="m", messages=[*HI["messages"], message, *results])
        assert_came_back_whole(scripted.commands[-1].prompt)


def test_responses(scripted):
    responses = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="-").responses
    asked = {"model": "m", "input": "Hi", "tools": [{"type": "function", **F}]}
    events = list(map(conforms, responses.create(stream=True, **asked)))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    kinds = dict.fromkeys(
        each.type.removeprefix("response.") for each in events if getattr(each, "output_index", 1) == 1
    )
    inner = ["content_part.added", "output_text.delta", "output_text.done", "content_part.done"]
    assert list(kinds) == ["created", "in_progress", "output_item.added", *inner, "output_item.done", "completed"]
    with responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, conforms(responses.create(**asked))):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Both.", "One moment.")
        assert [each.arguments for each in calls] == ARGUMENTS
        results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Rain"} for each in calls]
        responses.create(model="m", input=[*HI["messages"], *response.output, *results])
        assert_came_back_whole(scripted.commands[-1].prompt)
    assert list(responses.create(model="m", input="Fail", stream=True))[-1].response.error.message == "It broke."


def test_messages(scripted):
    messages = anthropic.Anthropic(base_url=scripted.url, api_key="-", max_retries=0).messages
    asked = HI | {"max_tokens": 99, "tools": [{"name": "f", "input_schema": F["parameters"]}]}
    asked |= {"thinking": {"type": "adaptive"}}
    with messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, conforms(messages.create(**asked))):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Both.", "One moment.", "tool_use")
        assert [each.input for each in calls] == [{"a": "Oslo"}, {}] and thought.signature
        results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Rain"} for each in calls]
        turns = [
            *HI["messages"],
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]
        messages.create(**asked | {"messages": turns})
        assert_came_back_whole(scripted.commands[-1].prompt)
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        list(messages.create(stream=True, system="Fail", **asked))


def test_ollama(scripted):
    client, tools = ollama.Client(scripted.url), [{"function": F}]
    parts, whole = (
        [each.message for each in client.chat(tools=tools, stream=True, **HI)],
        client.chat(tools=tools, **HI).message,
    )
    assert "".join(each.thinking or "" for each in parts) == whole.thinking == "Both."
    assert [call for each in parts for call in each.tool_calls or ()] == whole.tool_calls
    client.chat("m", [*HI["messages"], whole, *[{"role": "tool", "tool_name": "f", "content": "Rain"}] * 2])
    assert_came_back_whole(scripted.commands[-1].prompt)
    with pytest.raises(ollama.ResponseError, match="It broke"):
        list(client.generate("m", "Fail", stream=True))


# One chunk ends a call, has the text after it, and begins the next call.
CALL_TEXT_CALL = [
    Chunk(0, "", tool_calls=(ToolCallPiece(0, "", "1", "f"), ToolCallPiece(0, '{"a": 1'))),
    Chunk(0, "And", tool_calls=(ToolCallPiece(0, "}"), ToolCallPiece(1, "", "2", "g"))),
    Chunk(0, "", tool_calls=(ToolCallPiece(1, "{}"),), finish_reason="tool_calls"),
]


def test_text_between_two_calls_is_a_block_between_theirs_in_messages():
    format = MessageFormat("m", stream=None)
    events = [event for chunk in CALL_TEXT_CALL for event in format.events(0, chunk)]
    kinds = [each["content_block"]["type"] for each in events if "content_block" in each]
    texts = [""] * len(kinds)
    for each in events:
        if delta := each.get("delta"):
            texts[each["index"]] += delta.get("text") or delta["partial_json"]
    assert (kinds, texts) == (["tool_use", "text", "tool_use"], ['{"a": 1}', "And", "{}"])


def test_text_between_two_calls_is_an_item_between_theirs_and_comes_back_in_one_turn(scripted):
    format = ResponsesFormat({})
    events = [event for chunk in CALL_TEXT_CALL for event in format.events(0, chunk)]
    first, text, second = items = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert (json.loads(first["arguments"]), text["content"][0]["text"], second["name"]) == ({"a": 1}, "And", "g")
    results = [{"type": "function_call_output", "call_id": id, "output": f"Result {id}"} for id in "21"]
    scripted.client.post("/v1/responses", json={"input": [*HI["messages"], *items, *results]}).raise_for_status()
    turn = "assistant\nAnd<call><fn=f><arg=a>\n1\n</arg></fn></call><call><fn=g></fn></call><|done|>"
    assert f"{turn}<|turn|>tool\nResult 1<|done|><|turn|>tool\nResult 2" in scripted.commands[-1].prompt
