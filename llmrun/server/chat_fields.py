"""Takes the unknown fields out of messages and tools in OpenAI's form, since the Python API would refuse them.

A value of the wrong type passes unchanged, for the Python API to refuse by its name.
"""

from collections.abc import Collection, Sequence
from typing import Any

from llmrun import ArgumentError
from llmrun.chat.chat_request import CHAT_OPTIONS
from llmrun.chat.images.parts import IMAGE_TYPES, SOURCE_KEYS
from llmrun.config.checks import brief
from llmrun.server.http import Json
from llmrun.server.ignored_fields import note_ignored
from llmrun.server.request_fields import Unsupported, supported_fields

_MESSAGE_FIELDS = ("role", "content", "name", "reasoning", "reasoning_content", "tool_calls", "tool_call_id")
_MESSAGE_METADATA = ("annotations", "refusal", "parsed", "provider_specific_fields", "cache_control")
_MESSAGE_UNSUPPORTED: Unsupported = dict.fromkeys(("function_call", "audio", "images"), ({}, [], "", False))
# For each type of part that is only text, the field that holds it.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_PART_METADATA = ("annotations", "logprobs", "parsed", "citations", "cache_control")
_TOOL_METADATA = ("cache_control", "defer_loading", "output_schema")  # all tools are in the prompt from the start
_FUNCTION_FIELDS = ("type", "name", "description", "parameters", "strict")

TOOL_UNSUPPORTED: Unsupported = {"allowed_callers": (["direct"],), "async": (False,)}


def known_messages(messages: Sequence[object]) -> list[Any]:
    """Returns chat messages without their unknown fields, or those of their parts and calls, and notes these."""
    return [_known_message(each, "messages[]") for each in messages]


def known_parts(content: object, where: str) -> Any:
    """Returns a message's content with plain text parts in place of all that are only text, and notes their extras."""
    if not isinstance(content, list):
        return content
    return [_known_part(each, where) if isinstance(each, dict) else each for each in content]


def known_tools(tools: object) -> Any:
    """Returns the function tools without their unknown fields, and notes these. A tool's schema is kept whole."""
    if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
        return tools
    return [_known_tool(each, "tools[]") for each in function_tools(tools, "function")]


def function_tools(tools: Sequence[Json], function_type: str) -> list[Json]:
    """Returns the tools that are functions. The others, such as a web search on the vendor's servers, are noted.

    An agent offers those among its own, and works without them. A request with no other tool is made for them, so it
    raises ArgumentError.
    """
    functions = []
    for tool in tools:
        if not tool.get("type") or tool["type"] == function_type:
            functions.append(tool)
        else:
            note_ignored(f"tools[{tool['type']}]")
    if tools and not functions:
        raise ArgumentError(
            f"tools[0] has type {brief(tools[0]['type'])}, and llmrun has only function tools. Leave it out."
        )
    return functions


def known_tool_choice(choice: object) -> object:
    """Returns a `tool_choice` as it is, and notes the unknown fields of one that names a function."""
    if isinstance(choice, dict):
        supported_fields(choice, ("type", "function", "name"), where="tool_choice")
        _known(choice.get("function"), "tool_choice.function", ("name",))
    return choice


def chat_options_of(keywords: Json) -> Json:
    """Returns those of a chat's keywords that decide its prompt, which is all but the sampling settings."""
    return {name: value for name, value in keywords.items() if name in CHAT_OPTIONS}


def _known_message(message: object, where: str) -> object:
    if not isinstance(message, dict):
        return message
    known = supported_fields(message, _MESSAGE_FIELDS, _MESSAGE_METADATA, _MESSAGE_UNSUPPORTED, where)
    if "content" in known:
        known["content"] = known_parts(known["content"], f"{where}.content[]")
    if isinstance(calls := known.get("tool_calls"), list):
        known["tool_calls"] = [_known_call(each, f"{where}.tool_calls[]") for each in calls]
    return known


def _known_part(part: Json, where: str) -> Json:
    kind = part.get("type")
    if kind == "tool_reference":  # the result of a search for tools, all of which are in the prompt already
        fields = supported_fields(part, ("type", "name", "tool_name"), _PART_METADATA, where=where)
        return {"type": "text", "text": f"The tool {fields.get('tool_name', fields.get('name'))} is available."}
    if kind in IMAGE_TYPES:
        _note_unknown_image_fields(part, where)
    if not isinstance(kind, str) or kind not in _TEXT_FIELDS:
        return part
    fields = supported_fields(part, ("type", _TEXT_FIELDS[kind]), _PART_METADATA, where=where)
    return {"type": "text", "text": fields.get(_TEXT_FIELDS[kind])}


def _note_unknown_image_fields(part: Json, where: str) -> None:
    """A `detail` is among them, unless it is left to the server."""
    for fields in (part, part.get("image_url"), part.get("source")):
        if isinstance(fields, dict):
            hints = ("type", "media_type", "cache_control", *(["detail"] if fields.get("detail") == "auto" else []))
            supported_fields(fields, SOURCE_KEYS, hints, where=where)


def _known_call(call: object, where: str) -> object:
    if not isinstance(call, dict):
        return call
    known = supported_fields(call, ("id", "type", "function"), ("index",), where=where)
    function = _known(known.get("function"), f"{where}.function", ("name", "arguments"), ("index", "parsed_arguments"))
    return known | {"function": function}


def _known_tool(tool: Json, where: str) -> object:
    if "function" not in tool:
        return supported_fields(tool, _FUNCTION_FIELDS, _TOOL_METADATA, TOOL_UNSUPPORTED, where)
    known = supported_fields(tool, ("type", "function"), _TOOL_METADATA, where=where)
    return known | {"function": _known(tool["function"], f"{where}.function", _FUNCTION_FIELDS, _TOOL_METADATA)}


def _known(value: object, where: str, fields: Collection[str], metadata: Collection[str] = ()) -> object:
    return supported_fields(value, fields, metadata, where=where) if isinstance(value, dict) else value
