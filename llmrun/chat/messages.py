"""Checks a conversation, and brings it into the form that templates expect."""

from collections.abc import Iterable, Mapping
from typing import Any

from llmrun import checks
from llmrun.errors import ArgumentError

Message = dict[str, str]
Conversation = str | Iterable[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TEXT_KEYS = ("name", "reasoning_content")


def normalise(conversation: Conversation, system: str | None = None) -> list[Message]:
    """A string is one user message."""
    given = [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
    messages = [_message(f"messages[{i}]", each) for i, each in enumerate(checks.items("messages", given))]
    if not messages:
        raise ArgumentError("messages is empty. Give at least one.")
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise ArgumentError("The messages start with a system message, and `system` is given too. Leave one out.")
    return [{"role": "system", "content": checks.text("system", system)}, *messages]


def _message(name: str, message: object) -> Message:
    if not isinstance(message, Mapping):
        raise ArgumentError(f"{name} must have a role and content, but is {checks.brief(message)}.")
    # Clients send a reply back as they got it, with its unused fields empty.
    extra = {str(key): value for key, value in message.items() if key not in ("role", "content") and value}
    if message.get("role") in ("tool", "function") or {"tool_calls", "function_call"} & extra.keys():
        raise ArgumentError(f"{name} is a tool call or its result, and llmrun doesn't support tools. Send it as text.")
    role = checks.one_of(f"{name}.role", message.get("role"), _ROLES)
    checks.known_names(f"field of {name}", extra, ("role", "content", *_TEXT_KEYS))
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "\n".join(_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    texts = {"content": "" if content is None and role == "assistant" else content, **extra}
    return {"role": _ROLES[role], **{key: checks.text(f"{name}.{key}", value) for key, value in texts.items()}}


def _part(name: str, part: object) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or kind != "text":
        raise ArgumentError(f"{name} has type {checks.brief(kind)}, and llmrun reads only parts of type 'text'.")
    return checks.text(f"{name}.text", part.get("text"))
