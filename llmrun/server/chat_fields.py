"""Takes the unknown fields out of messages and tools in OpenAI's form, since the Python API would refuse them.

A value of the wrong type passes unchanged, for the Python API to refuse by its name.
"""

from collections.abc import Collection
from typing import Any

from llmrun.server.request_fields import Unsupported, supported_fields

_MESSAGE_FIELDS = ("role", "content", "name", "reasoning", "reasoning_content", "tool_calls", "tool_call_id")
_MESSAGE_METADATA = ("annotations", "refusal", "parsed", "provider_specific_fields", "cache_control")
_MESSAGE_UNSUPPORTED: Unsupported = {"function_call": ({},), "audio": ({},)}
_TEXT_TYPES = ("text", "input_text", "output_text")
_PART_METADATA = ("annotations", "logprobs", "parsed", "citations", "cache_control")
_FUNCTION_FIELDS = ("type", "name", "description", "parameters", "strict")


def known_messages(messages: object, where: str = "messages[]") -> Any:
    """Returns chat messages without their unknown fields, or those of their parts and calls, and notes these."""
    if not isinstance(messages, list):
        return messages
    return [_known_message(each, where) for each in messages]


def known_parts(content: object, where: str) -> Any:
    """Returns a message's content without the unknown fields of its text parts, and notes these."""
    if not isinstance(content, list):
        return content
    return [
        _known(part, where, ("type", "text"), _PART_METADATA) if _has_type(part, _TEXT_TYPES) else part
        for part in content
    ]


def known_tools(tools: object, where: str = "tools[]") -> Any:
    """Returns function tools without their unknown fields, and notes these. A tool's schema is kept whole."""
    if not isinstance(tools, list):
        return tools
    return [_known_tool(each, where) if _has_type(each, ("function", "", None)) else each for each in tools]


def _known_message(message: object, where: str) -> object:
    if not isinstance(message, dict):
        return message
    known = supported_fields(message, _MESSAGE_FIELDS, _MESSAGE_METADATA, _MESSAGE_UNSUPPORTED, where)
    if "content" in known:
        known["content"] = known_parts(known["content"], f"{where}.content[]")
    if isinstance(calls := known.get("tool_calls"), list):
        known["tool_calls"] = [_known_call(each, f"{where}.tool_calls[]") for each in calls]
    return known


def _known_call(call: object, where: str) -> object:
    if not isinstance(call, dict):
        return call
    known = supported_fields(call, ("id", "type", "function"), ("index",), where=where)
    function = _known(known.get("function"), f"{where}.function", ("name", "arguments"), ("index", "parsed_arguments"))
    return known | {"function": function}


def _known_tool(tool: dict[str, Any], where: str) -> object:
    if "function" not in tool:
        return _known(tool, where, _FUNCTION_FIELDS, ("cache_control",))
    known = supported_fields(tool, ("type", "function"), ("cache_control",), where=where)
    return known | {"function": _known(tool["function"], f"{where}.function", _FUNCTION_FIELDS)}


def _known(value: object, where: str, fields: Collection[str], metadata: Collection[str] = ()) -> object:
    return supported_fields(value, fields, metadata, where=where) if isinstance(value, dict) else value


def _has_type(value: object, types: tuple[str | None, ...]) -> bool:
    return isinstance(value, dict) and value.get("type") in types
