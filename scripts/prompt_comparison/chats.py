"""Holds the chats that are compared, as bodies of /apply-template."""

import json
from typing import Any

Body = dict[str, Any]

_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Gives a city's weather.",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Its name, such as Tromsø"},
                    "days": {"type": "integer", "description": "How far ahead", "minimum": 1},
                    "unit": {"type": "string", "description": "Of temperature", "enum": ["C", "F"]},
                },
                "required": ["city"],
            },
        },
    },
    {
        "type": "function",
        "function": {
            "name": "add_note",
            "description": "Keeps a note.",
            "parameters": {  # in the order that zod and pydantic give, which isn't the usual one
                "properties": {
                    "tags": {"description": "To find it by", "items": {"type": "string"}, "type": "array"},
                    "pinned": {"description": "Show it first", "type": "boolean"},
                },
                "required": ["tags"],
                "type": "object",
                "additionalProperties": False,
            },
        },
    },
]


def _call(id: str, name: str, **arguments: object) -> Body:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": id, "type": "function", "function": function}


_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "How is the weather in Tromsø?"}
_ANSWER = {"role": "assistant", "content": "It rains."}
_FOLLOW_UP = {"role": "user", "content": "And tomorrow?"}
CALLS = [
    _call("call_0123456789abcdef", "get_weather", city="Kvaløya", days=2),
    _call("call_fedcba9876543210", "add_note", tags=["rain", "<north>"], pinned=True),
]
_RESULTS = [
    {"role": "tool", "tool_call_id": CALLS[0]["id"], "name": "get_weather", "content": "Rain, 4 degrees"},
    {"role": "tool", "tool_call_id": CALLS[1]["id"], "name": "add_note", "content": '{"saved": true}'},
]
_ONE_CALL = {"role": "assistant", "content": "", "tool_calls": CALLS[:1]}
_THOUGHT = {"reasoning_content": "I should look it up."}

_CONVERSATIONS: dict[str, Body] = {
    "question": {"messages": [_QUESTION]},
    "system": {"messages": [_SYSTEM, _QUESTION]},
    "turns": {"messages": [_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP]},
    "past-reasoning": {"messages": [_QUESTION, _ANSWER | _THOUGHT, _FOLLOW_UP]},
    "spaces": {"messages": [each | {"content": f" {each['content']}\n"} for each in (_QUESTION, _ANSWER, _FOLLOW_UP)]},
    "tools": {"messages": [_QUESTION], "tools": _TOOLS},
    "call": {"messages": [_SYSTEM, _QUESTION, _ONE_CALL, _RESULTS[0]], "tools": _TOOLS},
    "parallel-calls": {"messages": [_QUESTION, _ONE_CALL | {"tool_calls": CALLS}, *_RESULTS], "tools": _TOOLS},
    "text-and-call": {"messages": [_QUESTION, _ONE_CALL | {"content": "Let me see."}, _RESULTS[0]], "tools": _TOOLS},
    "reasoned-call": {"messages": [_QUESTION, _ONE_CALL | _THOUGHT, _RESULTS[0]], "tools": _TOOLS},
    "past-call": {"messages": [_QUESTION, _ONE_CALL | _THOUGHT, _RESULTS[0], _ANSWER, _FOLLOW_UP], "tools": _TOOLS},
}
_REASONING: dict[str, Body] = {"unset": {}, "on": {"enable_thinking": True}, "off": {"enable_thinking": False}}

CHATS = {
    f"{name}/{reasoning}": conversation | {"chat_template_kwargs": keywords}
    for name, conversation in _CONVERSATIONS.items()
    for reasoning, keywords in _REASONING.items()
}

THOUGHT = _THOUGHT["reasoning_content"]
# A text from each part of the chats, which no template prints by itself or escapes.
_SAMPLES = (
    *(each["content"] for each in (_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP, _RESULTS[0])),
    THOUGHT,
    "s weather.",  # the two tools
    "Keeps a note.",
    "Kval",  # the two calls
    "north",
    "saved",  # the second result
)


def lost_parts(body: Body, prompt: str) -> set[str]:
    """Returns a sample of each part of a chat that is missing from its prompt."""
    asked = json.dumps(body, ensure_ascii=False)
    return {each for each in _SAMPLES if each in asked and each not in prompt}
