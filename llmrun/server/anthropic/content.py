"""Translates the content blocks of Anthropic's messages into chat messages."""

from collections.abc import Iterator
from typing import Any

from llmrun.chat.messages import parts_of, text_of
from llmrun.server.chat_fields import known_parts
from llmrun.server.http import Json
from llmrun.server.ignored_fields import note_ignored
from llmrun.server.request_fields import Unsupported, optional_object, supported_fields

_BLOCKS = "messages[].content[]"
_METADATA = ("type", "cache_control", "signature", "data", "caller")
_UNSUPPORTED: Unsupported = {"citations": ({}, {"enabled": False})}


def chat_messages(name: str, role: str, content: str | list[Json], is_newest: bool) -> Iterator[Json]:
    """Yields a chat message for each tool result in a message, and then one for the rest. `name` is for errors."""
    blocks: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    parts = []
    reasoning = []
    calls = []
    has_results = False
    for block in blocks:
        match block.get("type"):
            case "tool_result":
                yield _tool_message(name, block, is_newest)
                has_results = True
            case "tool_use":
                call = _fields(block, "id", "name", "input")
                arguments = optional_object(f"An input in {name}", call.get("input"))
                calls.append({"id": call.get("id"), "function": {"name": call.get("name"), "arguments": arguments}})
            case "thinking" | "redacted_thinking":
                thinking = _fields(block, "thinking").get("thinking", "")
                reasoning.append(text_of(f"The thinking in {name}", thinking))
            case str(kind) if kind.endswith(("_tool_use", "_tool_result")):  # an earlier use of Anthropic's tools
                note_ignored(f"messages[].content[{kind}]")
            case _:
                parts.append(block)
    if parts or not has_results:
        own = _content(f"{name}.content", parts, _BLOCKS, is_newest)
        yield {"role": role, "content": own, "reasoning_content": "".join(reasoning), "tool_calls": calls}


def text_of_blocks(name: str, content: object, where: str) -> str:
    """Returns a text, or the text of blocks, which may be documents of plain text and search results."""
    return text_of(name, _plain_parts(content, where))


def _content(name: str, content: object, where: str, is_newest: bool, lead: str = "") -> str | list[object]:
    """Returns a chat message's content, which starts with `lead`. It is one text unless it has images."""
    parts = parts_of(name, _plain_parts(content, where), is_newest=is_newest)
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return lead + "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in (lead, *parts) if part]


def _plain_parts(content: object, where: str) -> object:
    if not isinstance(content, list):
        return content
    return known_parts([part for block in content for part in _parts(block)], where)


def _tool_message(name: str, block: Json, is_newest: bool) -> Json:
    result = _fields(block, "tool_use_id", "content", "is_error")
    lead = "Error: " if result.get("is_error") else ""
    content = _content(f"A tool_result in {name}", result.get("content") or "", f"{_BLOCKS}.content[]", is_newest, lead)
    return {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": content}


def _parts(block: object) -> list[Any]:
    """Returns the parts of a block that wraps text, led by what it says about that text, or else the block itself."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return [*_captions(block, "title", "context"), {"type": "text", "text": text}]
        case {"type": "document", "source": {"type": "content", "content": list(parts)}}:
            return [*_captions(block, "title", "context"), *parts]
        case {"type": "search_result", "content": list(parts)}:
            return [*_captions(block, "title", "source"), *parts]
    return [block]


def _captions(block: Any, *names: str) -> list[Json]:
    fields = _fields(block, "source", "content", *names)
    if isinstance(source := fields.get("source"), dict):
        supported_fields(source, ("type", "data", "content"), ("media_type",), where=f"{_BLOCKS}.source")
    return [{"type": "text", "text": fields[name]} for name in names if name in fields]


def _fields(block: Json, *known: str) -> Json:
    return supported_fields(block, known, _METADATA, _UNSUPPORTED, _BLOCKS)
