"""Checks a conversation, and brings it into the form that templates expect."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from llmrun.chat.schemas import plain_json
from llmrun.config import checks
from llmrun.errors import ArgumentError

Message = dict[str, Any]
Conversation = str | Iterable[Mapping[str, Any]]

IMAGE_PLACEHOLDER = "[An image was here. This model can't see images.]"

MOST_MESSAGES, MOST_CALLS = 2**14, 512  # the calls are of one message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_KEYS = ("name", "reasoning_content", "tool_call_id")
_OUTPUT_KEYS = ("annotations", "parsed", "provider_specific_fields", "cache_control")  # that clients add to a reply
_IMAGES = ("image", "image_url", "input_image")


def normalise(conversation: Conversation, system: str | None = None) -> list[Message]:
    """A string is one user message."""
    given = [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
    entries = checks.items("messages", given)
    if len(entries) > MOST_MESSAGES:
        raise ArgumentError(f"There are {len(entries):,} messages. Give {MOST_MESSAGES:,} at most.")
    messages = [_message(f"messages[{i}]", each, i == len(entries) - 1) for i, each in enumerate(entries)]
    if not messages:
        raise ArgumentError("messages is empty. Give at least one.")
    _pair_results_with_calls(messages)
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise ArgumentError("The messages start with a system message, and `system` is given too. Leave one out.")
    return [{"role": "system", "content": checks.text("system", system)}, *messages]


def text_of(name: str, content: object, is_newest: bool) -> str:
    """An image further back is only marked, since its client would send it again with every later message."""
    if not isinstance(content, list | tuple):
        return checks.text(name, content)
    return "\n".join(_part(f"{name}[{index}]", part, is_newest) for index, part in enumerate(content))


def _message(name: str, message: object, is_newest: bool) -> Message:
    if not isinstance(message, Mapping):
        raise ArgumentError(f"{name} must have a role and content, but is {checks.brief(message)}.")
    # Clients send a reply back as they got it, with its unused fields empty.
    extra = {
        str(key): value for key, value in message.items() if key not in ("role", "content", *_OUTPUT_KEYS) and value
    }
    role = _ROLES[checks.one_of(f"{name}.role", message.get("role"), _ROLES)]
    if "reasoning" in extra:
        extra["reasoning_content"] = extra.pop("reasoning")
    calls = checks.items(f"{name}.tool_calls", extra.pop("tool_calls", ())) if role == "assistant" else ()
    if len(calls) > MOST_CALLS:
        raise ArgumentError(f"{name} has {len(calls):,} tool calls. Give {MOST_CALLS} at most in one message.")
    checks.known_names(f"field of {name}", extra, ("role", "content", *_TEXT_KEYS))
    content = "" if message.get("content") is None and role in ("assistant", "tool") else message.get("content")
    result: Message = {"role": role, "content": text_of(f"{name}.content", content, is_newest)}
    result |= {key: checks.text(f"{name}.{key}", value) for key, value in extra.items()}
    if calls:
        result["tool_calls"] = [_call(f"{name}.tool_calls[{index}]", each) for index, each in enumerate(calls)]
    return result


def _part(name: str, part: object, is_newest: bool) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in _IMAGES:
        if is_newest:
            raise ArgumentError(f"{name} is an image ({kind}), and llmrun has no vision yet. Send text instead.")
        return IMAGE_PLACEHOLDER
    if not isinstance(part, Mapping) or kind not in ("text", "input_text", "output_text"):
        raise ArgumentError(f"{name} has type {checks.brief(kind)}, and llmrun reads only parts of type 'text'.")
    return checks.text(f"{name}.text", part.get("text"))


def _call(name: str, call: object) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise ArgumentError(f"{name} must have a function with a name and arguments, but is {checks.brief(call)}.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):  # a call that was cut off must not end the conversation
            arguments = {"unfinished_arguments": arguments}
    if not isinstance(arguments, Mapping):
        raise ArgumentError(f"{name}.function.arguments must be a JSON object, not {checks.brief(arguments)}.")
    checked = {
        "name": checks.text(f"{name}.function.name", function.get("name")),
        "arguments": plain_json(f"{name}.function.arguments", arguments),
    }
    return {"id": checks.text(f"{name}.id", call.get("id") or ""), "type": "function", "function": checked}


def _pair_results_with_calls(messages: list[Message]) -> None:
    """By id, else by name, else in order. Ids become nine letters and digits, on which Mistral's templates insist."""
    waiting: list[tuple[str, dict[str, Any]]] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [(call["id"], call) for call in calls]
            for position, call in enumerate(calls):
                call["id"] = _short_id(call["id"] or f"{index}.{position}")
        elif message["role"] == "tool":
            id, name = message.get("tool_call_id"), message.get("name")
            matches = [each for each in waiting if each[0] == id]
            matches += [each for each in waiting if each[1]["function"]["name"] == name]
            if found := next(iter(matches or waiting), None):
                waiting.remove(found)
                message |= {"tool_call_id": found[1]["id"], "name": found[1]["function"]["name"]}
            else:  # its call has been trimmed from the history
                messages[index] = {"role": "user", "content": f"A tool returned:\n{message['content']}"}


def _short_id(id: str) -> str:
    return id if len(id) == 9 and id.isalnum() else hashlib.sha256(id.encode()).hexdigest()[:9]
