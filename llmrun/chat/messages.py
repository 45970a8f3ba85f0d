"""Checks a conversation, and brings it into the form that templates expect."""

from collections.abc import Iterable, Mapping
from typing import Any

from llmrun.chat.tool_calls.history import MAX_CALLS, checked_call, with_results_paired
from llmrun.config import checks
from llmrun.errors import ArgumentError

Message = dict[str, Any]
Conversation = str | Iterable[Mapping[str, Any]]

IMAGE_PLACEHOLDER = "[An image was here. This model can't see images.]"

MAX_MESSAGES = 2**14

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_KEYS = ("name", "reasoning_content", "tool_call_id")
_OUTPUT_KEYS = ("annotations", "parsed", "provider_specific_fields", "cache_control")  # that clients add to a reply
_IMAGES = ("image", "image_url", "input_image")


def normalise(conversation: Conversation, system: str | None = None) -> list[Message]:
    """Returns checked copies of the messages, each with plain text as its content. A string is one user message."""
    given = [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
    entries = checks.items("messages", given)
    if len(entries) > MAX_MESSAGES:
        raise ArgumentError(f"There are {len(entries):,} messages. Give {MAX_MESSAGES:,} at most.")
    last = len(entries) - 1
    messages = [_message(f"messages[{index}]", each, is_newest=index == last) for index, each in enumerate(entries)]
    if not messages:
        raise ArgumentError("messages is empty. Give at least one.")
    messages = with_results_paired(messages)
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise ArgumentError("The messages start with a system message, and `system` is given too. Leave one out.")
    return [{"role": "system", "content": checks.text("system", system)}, *messages]


def text_of(name: str, content: object, *, is_newest: bool) -> str:
    """Returns a message's content, which may be a list of parts, as one text. `name` is for errors.

    An image in the newest message is refused. An earlier one becomes a placeholder, since its client would send it
    again with every later message, and the conversation could never go on.
    """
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
    if len(calls) > MAX_CALLS:
        raise ArgumentError(f"{name} has {len(calls):,} tool calls. Give {MAX_CALLS} at most in one message.")
    checks.known_names(f"field of {name}", extra, ("role", "content", *_TEXT_KEYS))
    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = ""
    result: Message = {"role": role, "content": text_of(f"{name}.content", content, is_newest=is_newest)}
    result |= {key: checks.text(f"{name}.{key}", value) for key, value in extra.items()}
    if calls:
        result["tool_calls"] = [checked_call(f"{name}.tool_calls[{index}]", each) for index, each in enumerate(calls)]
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
