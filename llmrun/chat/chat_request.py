"""Checks the arguments of a chat, but for its sampling settings. Nothing here depends on a model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llmrun.chat.images.markers import ConversationImages
from llmrun.chat.messages import Conversation, Message, normalise, with_images
from llmrun.chat.schema_rewriting import for_grammar
from llmrun.chat.schemas import schema_of
from llmrun.chat.tool_calls.definitions import ToolSet, tool_set_of
from llmrun.config import checks
from llmrun.config.template_options import TEMPLATE_OPTIONS, TemplateOptions, template_options_of
from llmrun.errors import ArgumentError
from llmrun.types.constraints import ResponseFormat

FORMAT_OPTIONS = ("schema", "regex", "grammar")
CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    *TEMPLATE_OPTIONS,
    "add_generation_prompt",
    "continue_final_message",
    *FORMAT_OPTIONS,
)

_MAX_GRAMMAR_LENGTH = 2**18


@dataclass(frozen=True)
class ChatRequest(TemplateOptions):
    """Holds a checked chat request. It depends on no model, so it can be rendered again after a reload."""

    messages: Sequence[Message]
    tools: ToolSet = field(default_factory=ToolSet)
    response_format: ResponseFormat | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # the assistant's turn is opened, as it is for a message that is continued
    images: ConversationImages = field(default_factory=ConversationImages)  # whose markers are in the messages

    def with_default_system(self, system: str | None) -> "ChatRequest":
        """Returns the request with that system prompt first, unless it is empty or the conversation has one."""
        if not system or any(each["role"] == "system" for each in self.messages):
            return self
        return replace(self, messages=[{"role": "system", "content": system}, *self.messages])


def chat_request_of(
    messages: Conversation, system: str | None, options: Mapping[str, Any], sources: object = None
) -> ChatRequest:
    """Checks a chat's arguments, but for its sampling settings. `sources` are those of `images=`."""
    continues = _optional_flag("continue_final_message", options)
    adds_turn = _optional_flag("add_generation_prompt", options)
    if continues and adds_turn:
        raise ArgumentError("add_generation_prompt begins a new message, and continue_final_message doesn't. Pick one.")
    images = ConversationImages()
    checked = normalise(messages, system, images)
    return ChatRequest(
        checked if sources is None else with_images(checked, sources, images),
        tool_set_of(options.get("tools"), options.get("tool_choice"), options.get("parallel_tool_calls")),
        format_of(options),
        continue_final_message=bool(continues),
        add_generation_prompt=bool(continues) or adds_turn is not False,
        images=images,
        **vars(template_options_of(options)),
    )


def format_of(options: Mapping[str, Any]) -> ResponseFormat | None:
    """Returns the schema, regex or grammar that a request's options give, if any."""
    return response_format_of(options.get("schema"), options.get("regex"), options.get("grammar"))


def response_format_of(schema: object, regex: object, grammar: object) -> ResponseFormat | None:
    """Checks the options for structured output, and returns the one that is given, if any."""
    given = []
    if schema is not None:
        given.append(ResponseFormat("schema", json.dumps(for_grammar(schema_of("schema", schema)))))
    if regex is not None:
        given.append(ResponseFormat("regex", _checked_source("regex", regex)))
    if grammar is not None:
        given.append(ResponseFormat("grammar", _checked_source("grammar", grammar)))
    if len(given) > 1:
        raise ArgumentError(f"A reply can have one form, but {given[0].kind} and {given[1].kind} are both given.")
    return given[0] if given else None


def _optional_flag(name: str, options: Mapping[str, Any]) -> bool | None:
    value = options.get(name)
    return None if value is None else checks.flag(name, value)


def _checked_source(name: str, value: object) -> str:
    source = checks.text(name, value)
    if len(source) > _MAX_GRAMMAR_LENGTH:
        raise ArgumentError(f"{name} may have {_MAX_GRAMMAR_LENGTH:,} characters at most. Simplify it.")
    return source
