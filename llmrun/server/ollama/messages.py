"""Brings Ollama's messages, tools and `context` into OpenAI's form, which the Python API takes."""

import json
from collections.abc import Sequence
from typing import Any

from llmrun import ArgumentError
from llmrun.config import checks
from llmrun.server.chat_fields import known_messages, known_tools
from llmrun.server.http import Json

_RENAMED_KEYS = {"thinking": "reasoning_content", "tool_name": "name"}
_BYTES_PER_NUMBER = 3  # of a `context`, so that each fits the 32 bits in which clients keep a token


def chat_messages(messages: Sequence[Json]) -> list[Json]:
    """Returns the messages without their unknown fields, and notes these."""
    return known_messages(_with_thinking_joined([_chat_message(each) for each in messages]))


def chat_tools(tools: list[Any] | None) -> Any:
    """Returns the tools without their unknown fields, or the empty ones that Go writes for what a schema lacks."""
    known = known_tools(tools)
    for tool in known or ():
        function = tool.get("function") if isinstance(tool, dict) else None
        if isinstance(function, dict) and "parameters" in function:
            function["parameters"] = _without_zero_values(function["parameters"])
    return known


def context_of(messages: Sequence[Json]) -> list[int]:
    """Returns the `context` with which a client of /api/generate continues this conversation.

    Ollama's holds the prompt's tokens, and clients only hand it back. This one holds the messages' text, so that the
    next prompt is the template's own for the whole conversation. Like Ollama's, it has no images.
    """
    texts = [each | {"content": _without_images(each["content"])} for each in messages]
    data = json.dumps(texts, ensure_ascii=False, separators=(",", ":")).encode()
    data += b" " * (-len(data) % _BYTES_PER_NUMBER)
    return [int.from_bytes(data[at : at + _BYTES_PER_NUMBER]) for at in range(0, len(data), _BYTES_PER_NUMBER)]


def messages_in(context: Sequence[int]) -> list[Json]:
    """Returns the conversation of a `context` that `context_of` has made. Raises ArgumentError for any other."""
    try:
        messages = json.loads(b"".join(each.to_bytes(_BYTES_PER_NUMBER) for each in context).decode() or "[]")
        return [{"role": each["role"], "content": each["content"]} for each in messages]
    except (ValueError, OverflowError, RecursionError, TypeError, KeyError):
        raise ArgumentError(
            "context is not one that llmrun has returned. Send the last reply's unchanged, or leave it out."
        ) from None


def _without_images(content: Any) -> Any:
    return content[-1]["text"] if isinstance(content, list) else content


def _chat_message(message: Json) -> Json:
    """Returns a message in OpenAI's form. Its images become parts before its text."""
    result = {_RENAMED_KEYS.get(key, key): value for key, value in message.items() if key != "images"}
    if isinstance(role := result.get("role"), str):
        result["role"] = role.lower()
    if not result.get("content"):
        result["content"] = ""
    if message.get("images"):
        images = [{"type": "image", "data": each} for each in checks.items("images", message["images"])]
        result["content"] = [*images, {"type": "text", "text": result["content"]}]
    return result


def _with_thinking_joined(messages: Sequence[Json]) -> list[Json]:
    """Makes a message of the role `thinking`, as Continue sends it, the reasoning of the assistant's message after it.

    With no such message, it is of a reply that was stopped, and is left out.
    """
    joined = []
    thinking = ""
    for index, message in enumerate(messages):
        if message.get("role") == "thinking":
            thinking += checks.text(f"messages[{index}].content", message["content"])
            continue
        if thinking and message.get("role") == "assistant" and not message.get("reasoning_content"):
            message = message | {"reasoning_content": thinking}
        joined.append(message)
        thinking = ""
    return joined


def _without_zero_values(schema: object) -> object:
    """Returns a schema without null keywords or an empty `type`, and its properties likewise."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in ("const", "default")}
    if kept.get("type") == "":
        del kept["type"]
    if isinstance(properties := kept.get("properties"), dict):
        kept["properties"] = {name: _without_zero_values(each) for name, each in properties.items()}
    return kept
