"""Replays the second request of a tool round as editors and libraries build it. Each means what the plain one does."""

import pytest

from llmrun.server.ignored_fields import HEADER

OPENAI, OLLAMA = "/v1/chat/completions", "/api/chat"
FUNCTION = {"name": "f", "description": "Does it.", "parameters": {"type": "object", "properties": {"a": {}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = {"role": "user", "content": "Hi"}
PARTS = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":"Oslo"}'}}
CALLING = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Rain"}
BARE_CALL = {"function": {"name": "f", "arguments": {"a": "Oslo"}}}
THOUGHT = {"role": "thinking", "content": "Hm"}
DETAILS = [{"type": "reasoning.text", "text": "Hm", "format": "unknown", "index": 0}]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}

# Each has a route, the fields beside the tools, the reasoning that the history holds, and the ignored fields.
ROUNDS = {
    "Cline": (
        OPENAI,
        {"messages": [PARTS, CALLING | {"reasoning_details": DETAILS}, RESULT], "temperature": 0, **USAGE},
        "",
        "messages[].reasoning_details",
    ),
    "Vercel AI SDK": (
        OPENAI,
        {
            "messages": [
                QUESTION,
                CALLING | {"content": None, "reasoning_content": "Hm", "tool_calls": [CALL | {"extra_content": {}}]},
                RESULT,
            ],
        },
        "Hm",
        "messages[].tool_calls[].extra_content",
    ),
    "Copilot": (
        OPENAI,
        {"messages": [QUESTION, CALLING | {"content": "", "cot_id": "7", "cot_summary": "Hm"}, RESULT], **USAGE},
        "",
        "messages[].cot_id, messages[].cot_summary",
    ),
    "Zed by OpenAI's API": (
        OPENAI,
        {
            "messages": [PARTS, CALLING | {"content": None, "reasoning_content": "Hm"}, RESULT],
            "prompt_cache_key": "thread",
            "tool_choice": TOOLS[0],
            **USAGE,
        },
        "Hm",
        "tool_choice.function.description, tool_choice.function.parameters",
    ),
    "Zed by Ollama's API": (
        OLLAMA,
        {
            "messages": [
                QUESTION,
                {"role": "assistant", "content": "", "tool_calls": [BARE_CALL], "thinking": None},
                {"role": "tool", "tool_name": "f", "content": "Rain"},
            ],
            "keep_alive": -1,
            "think": None,
            "options": dict.fromkeys(("num_ctx", "num_predict", "stop", "temperature", "top_p")),
        },
        "",
        None,
    ),
    "Continue": (
        OLLAMA,
        {
            "messages": [
                QUESTION,
                THOUGHT,
                {"role": "assistant", "content": "", "tool_calls": [BARE_CALL]},
                {"role": "tool", "content": "Rain"},
            ],
            "keep_alive": 1800,
            "options": {"num_predict": 4096, "num_ctx": 2**20, "num_thread": 8},
        },
        "Hm",
        "options.num_thread, options.num_ctx",
    ),
    "LangChain": (
        OLLAMA,
        {
            "messages": [
                QUESTION | {"images": []},
                {"role": "assistant", "content": "", "images": [], "thinking": "Hm", "tool_calls": [CALL | BARE_CALL]},
                RESULT | {"images": []},
            ],
        },
        "Hm",
        None,
    ),
}


@pytest.mark.parametrize(("route", "fields", "reasoning", "ignored"), ROUNDS.values(), ids=ROUNDS)
def test_a_tool_round_has_the_prompt_of_the_plain_one(scripted, route, fields, reasoning, ignored):
    plain = {"messages": [QUESTION, CALLING | {"reasoning_content": reasoning}, RESULT], "tools": TOOLS}
    prompt = scripted.client.post("/apply-template", json=plain).json()["prompt"]
    assert ("Hm" in prompt) == bool(reasoning)
    response = scripted.client.post(route, json=fields | {"tools": TOOLS})
    assert (response.status_code, response.headers.get(HEADER)) == (200, ignored), response.text
    assert scripted.commands[-1].prompt == prompt


def test_a_stopped_thought_is_no_part_of_the_prompt(scripted):
    scripted.client.post(OLLAMA, json={"messages": [QUESTION]}).raise_for_status()
    scripted.client.post(OLLAMA, json={"messages": [QUESTION, THOUGHT]}).raise_for_status()
    assert scripted.commands[-1].prompt == scripted.commands[-2].prompt


def test_a_thought_alone_is_refused(scripted):
    response = scripted.client.post(OLLAMA, json={"messages": [THOUGHT]})
    assert response.status_code == 400 and "messages is empty" in response.json()["error"]
