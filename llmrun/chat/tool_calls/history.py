"""Checks the tool calls that a conversation already holds, and pairs each tool result with its call."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from llmrun.chat.schemas import plain_json
from llmrun.config import checks
from llmrun.errors import ArgumentError

_ID_LENGTH = 9


def checked_call(name: str, call: object) -> dict[str, Any]:
    """Returns a copy of a call in OpenAI's form, with its arguments parsed. `name` is for errors."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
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


def pair_results_with_calls(messages: list[dict[str, Any]]) -> None:
    """Gives each tool result its call's id and name, in place. It matches by id, else by name, else in order."""
    unanswered: list[tuple[str, dict[str, Any]]] = []  # the id that the client knows, and the call
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [(call["id"], call) for call in calls]
            for position, call in enumerate(calls):
                call["id"] = _short_id(call["id"] or f"{index}.{position}")
        elif message["role"] == "tool" and unanswered:
            same_id = [(id, call) for id, call in unanswered if id == message.get("tool_call_id")]
            same_name = [(id, call) for id, call in unanswered if call["function"]["name"] == message.get("name")]
            id, call = (same_id or same_name or unanswered)[0]
            unanswered.remove((id, call))
            message["tool_call_id"] = call["id"]
            message["name"] = call["function"]["name"]
        elif message["role"] == "tool":  # its call has been trimmed from the history
            messages[index] = {"role": "user", "content": f"A tool returned:\n{message['content']}"}


def _short_id(id: str) -> str:
    """Returns an id of nine letters and digits, on which Mistral's templates insist."""
    if len(id) == _ID_LENGTH and id.isalnum():
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:_ID_LENGTH]
