"""An unknown field changes nothing, wherever it is, and is named in a header and once in the log."""

import json
import logging

import anyio
import httpx
import pytest
from starlette.responses import Response

from llmrun.server.ignored_fields import HEADER, IgnoredFieldsMiddleware, note_ignored
from tests.support.scripted_server import ORIGIN

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
TEXT = {"type": "text", "text": "Hi"}

# Each has an object at every place where its API has one.
BODIES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [TEXT]},
            {
                "role": "assistant",
                "content": [{"type": "refusal", "refusal": "No"}],
                "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "tool_reference", "name": "f"}]},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "stream_options": {"include_usage": True},
        "stop": ["END"],
        "max_tokens": 500,
    },
    "/v1/completions": {"prompt": {"prompt_string": "Hi"}, "structured_outputs": {"choice": ["a"]}},
    "/completion": {"prompt": {"content": [TEXT]}},
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "tool", "tool_name": "f", "content": "Rain"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "options": {"seed": 1},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "id": "1", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Rain"}]},
            {"type": "additional_tools", "tools": [{"type": "function", "name": "g"}]},
        ],
        "tools": [{"type": "function", **FUNCTION}, {"type": "namespace", "name": "n", "tools": [FUNCTION]}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": FORMAT},
        "reasoning": {"effort": "low"},
        "stream_options": {"include_obfuscation": False},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "search_result", "title": "T", "source": "S", "content": [TEXT]}]},
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "Body"}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "s"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "output_config": {"effort": "low", "format": FORMAT},
    },
}
USERS_OWN = ("schema", "parameters", "input_schema")  # whose keys are not fields


def places(node, path=()):
    """Yields the path and the value of everything in a body, but for the insides of schemas and arguments."""
    yield path, node
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        if key not in USERS_OWN and child != {}:
            yield from places(child, (*path, key))


def with_value(body, path, value):
    changed = node = json.loads(json.dumps(body))  # a copy in which no object is in two places
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return changed


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_an_unknown_field_at_any_depth_changes_nothing_and_is_named(scripted, route, stream):
    body = BODIES[route] | {"stream": stream} | ({} if route == "/api/chat" else {"seed": 1})
    plain = scripted.client.post(route, json=body)
    assert (plain.status_code, plain.headers.get(HEADER)) == (200, None), plain.text
    paths = [path for path, node in places(body) if isinstance(node, dict)]
    for index, path in enumerate(paths):
        body = with_value(body, (*path, f"odd{index}"), {"deep": [1]})
    response = scripted.client.post(route, json=body)
    assert response.status_code == 200, response.text
    assert scripted.commands[-1] == scripted.commands[-2]
    named = [name.rpartition(".")[2] for name in response.headers[HEADER].split(", ")]
    assert sorted(named) == sorted(f"odd{index}" for index in range(len(paths)))


@pytest.mark.parametrize("route", BODIES)
def test_a_wrong_value_at_any_depth_is_no_server_error(scripted, route):
    for path, _ in list(places(BODIES[route]))[1:]:
        for value in (None, 7, "x", [[]], {"type": []}):
            response = scripted.client.post(route, json=with_value(BODIES[route], path, value))
            assert response.status_code in (200, 400), (path, value, response.text)


def test_copilots_field_is_named_in_each_reply_and_logged_once(scripted, caplog):
    body = {"messages": [{"role": "assistant", "content": "Hm", "cot_id": "1"}, *HI["messages"]], "user": "me"}
    with caplog.at_level(logging.WARNING, "llmrun"):
        for _ in range(2):
            headers = scripted.client.post(CHAT, json=body, headers={"Origin": ORIGIN}).headers
            assert (headers[HEADER], headers["Access-Control-Expose-Headers"]) == ("messages[].cot_id", HEADER)
    assert caplog.text.count("cot_id") == 1
    assert HEADER not in scripted.client.post(CHAT, json=HI).headers


def test_a_control_and_an_error_name_their_ignored_fields(scripted):
    control = scripted.client.post("/flush_cache", json={"force": True})
    assert (control.status_code, control.headers[HEADER]) == (200, "force")
    refusal = scripted.client.post(CHAT, json=HI | {"top_kk": 1, "top_p": 2})
    assert (refusal.status_code, refusal.headers[HEADER]) == (400, "top_kk")


def test_a_name_cannot_forge_a_header_or_a_line_of_the_log(scripted, caplog):
    names = ["a\r\nSet-Cookie: b", "\x1b[2J, é", "", "x" * 100_000]
    with caplog.at_level(logging.WARNING, "llmrun"):
        response = scripted.client.post(CHAT, json=HI | dict.fromkeys(names, 1))
    shown = f'a%0D%0ASet-Cookie%3A%20b, %1B[2J%2C%20%C3%A9, "", {"x" * 80}...'
    assert (response.status_code, response.headers[HEADER]) == (200, shown)
    assert [each.endswith(shown) for each in caplog.messages] == [True]


def test_the_header_and_the_log_are_bounded(caplog):
    async def app(scope, receive, send):
        for index in range(5000):
            note_ignored(f"{scope['path'][1:]}.{index}")
        await Response()(scope, receive, send)

    async def headers():
        transport = httpx.ASGITransport(IgnoredFieldsMiddleware(app))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return [(await client.get(f"/{index}")).headers[HEADER] for index in range(10)]

    with caplog.at_level(logging.WARNING, "llmrun"):
        values = anyio.run(headers)
    assert all(2000 < len(each) <= 2048 and each.endswith(", ...") for each in values)
    *listed, last = caplog.messages
    assert sum(len(each.partition(": ")[2].split(", ")) for each in listed) == 1000 and last.startswith("No more")
