"""Turns the arguments of a request into JSON for a server, once the checks of a local model have passed."""

import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from llmrun.chat.chat_request import chat_request_of, format_of
from llmrun.chat.images.parts import IMAGE_TYPES, ImagePart, data_url
from llmrun.chat.messages import Conversation, image_sources
from llmrun.chat.schemas import schema_of
from llmrun.chat.tool_calls.definitions import describe_function
from llmrun.config import checks
from llmrun.errors import ArgumentError
from llmrun.runtime.inputs import checked_settings, with_iterators_read
from llmrun.runtime.remote.connection import Json


def chat_arguments(
    messages: Conversation, system: str | None, images: object, options: Mapping[str, Any], allowed: tuple[str, ...]
) -> Json:
    """Returns the fields of a chat's body. Images are read here, so that the server opens no path."""
    conversation = messages if isinstance(messages, str) else checks.items("messages", messages)
    sources = [] if images is None else image_sources(images)
    options = with_iterators_read(options)
    chat_request_of(conversation, system, options, sources)
    parts = [ImagePart.of_argument(f"images[{index}]", each) for index, each in enumerate(sources)]
    return {
        "messages": conversation if isinstance(conversation, str) else _messages(conversation),
        "system": system,
        "images": [data_url(part.file) for part in parts],
        "options": options_as_json(options, allowed),
    }


def options_as_json(options: Mapping[str, Any], prompt_options: tuple[str, ...]) -> Json:
    """Returns a request's checked options. Raises ArgumentError for those that can't cross HTTP."""
    if options.get("logits_processors"):
        raise ArgumentError(
            "logits_processors can't be sent to a server, which runs no client's code. Use llmrun.load, or else "
            "logit_bias, schema, regex or grammar."
        )
    settings = checked_settings(options, prompt_options)
    format_of(options)
    given = {name: options[name] for name in prompt_options if options.get(name) is not None}
    if "schema" in given:
        given["schema"] = schema_of("schema", given["schema"])
    if "tools" in given:
        given["tools"] = [_tool(f"tools[{index}]", each) for index, each in enumerate(given["tools"])]
    if callable(given.get("tool_choice")):
        given["tool_choice"] = given["tool_choice"].__name__
    return {**settings, **_plain(given)}


def _messages(messages: Iterable[Mapping[str, Any]]) -> Any:
    copies = [dict(message) for message in messages]
    for index, message in enumerate(copies):
        if isinstance(parts := message.get("content"), list | tuple):
            message["content"] = [_part(f"messages[{index}].content[{at}]", part) for at, part in enumerate(parts)]
    return _plain(copies)


def _part(name: str, part: Mapping[str, Any]) -> Mapping[str, Any]:
    if part["type"] not in IMAGE_TYPES:
        return part
    image = ImagePart.of_part(name, part, is_newest=True)
    return part if image.is_text else {"type": part["type"], "url": data_url(image.file)}


def _tool(where: str, tool: Any) -> Json:
    if callable(tool):
        return describe_function(where, tool)
    function = dict(tool.get("function", tool))
    return function | {"parameters": schema_of(f"{where}.parameters", function.get("parameters") or {})}


def _plain(value: object) -> Any:
    """Returns a copy in JSON's types. The checks have passed, so a value of any other type is one that nobody reads."""

    def convert(other: object) -> object:
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, numbers.Integral):
            return int(other)
        return list(other) if isinstance(other, Iterable) else None

    return json.loads(json.dumps(value, default=convert, skipkeys=True))
