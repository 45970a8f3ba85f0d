"""Checks the arguments of a chat, but for its sampling settings. Nothing here depends on a model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmrun.chat.messages import Conversation, Message, normalise
from llmrun.chat.schema_rewriting import for_grammar
from llmrun.chat.schemas import schema_of
from llmrun.chat.tool_calls.definitions import ToolSet, tool_set_of
from llmrun.config import checks
from llmrun.errors import ArgumentError
from llmrun.types.constraints import ResponseFormat

FORMAT_OPTIONS = ("schema", "regex", "grammar")
CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "reasoning_budget",
    "continue_final_message",
    *FORMAT_OPTIONS,
)
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_MAX_GRAMMAR_LENGTH = 2**18


@dataclass(frozen=True)
class ChatRequest:
    """Holds a checked chat request. It depends on no model, so it can be rendered again after a reload."""

    messages: Sequence[Message]
    tools: ToolSet = field(default_factory=ToolSet)
    response_format: ResponseFormat | None = None
    reasoning: bool | str | None = None  # on, off, one of EFFORTS, or None for the template's default
    continue_final_message: bool = False
    reasoning_budget: int | None = None  # the most tokens of reasoning; -1 is no limit, and None the model's default


def chat_request_of(messages: Conversation, system: str | None, options: Mapping[str, Any]) -> ChatRequest:
    """Checks a chat's arguments, but for its sampling settings."""
    continues = options.get("continue_final_message")
    budget = options.get("reasoning_budget")
    return ChatRequest(
        normalise(messages, system),
        tool_set_of(options.get("tools"), options.get("tool_choice"), options.get("parallel_tool_calls")),
        format_of(options),
        reasoning_of(options.get("reasoning")),
        continues is not None and checks.flag("continue_final_message", continues),
        None if budget is None else checks.integer("reasoning_budget", budget, -1),
    )


def format_of(options: Mapping[str, Any]) -> ResponseFormat | None:
    """Returns the schema, regex or grammar that a request's options give, if any."""
    return response_format_of(options.get("schema"), options.get("regex"), options.get("grammar"))


def response_format_of(schema: object, regex: object, grammar: object) -> ResponseFormat | None:
    """Checks the options for structured output, and returns the one that is given, if any."""
    given = []
    if schema is not None:
        given.append(ResponseFormat("schema", json.dumps(for_grammar(schema_of("schema", schema), strict=True))))
    if regex is not None:
        given.append(ResponseFormat("regex", _checked_source("regex", regex)))
    if grammar is not None:
        given.append(ResponseFormat("grammar", _checked_source("grammar", grammar)))
    if len(given) > 1:
        raise ArgumentError(f"A reply can have one form, but {given[0].kind} and {given[1].kind} are both given.")
    return given[0] if given else None


def reasoning_of(value: object) -> bool | str | None:
    """Checks the `reasoning` option, and returns it with the effort "none" as False."""
    if value is None or isinstance(value, bool):
        return value
    effort = checks.one_of("The reasoning effort", value, ("none", *EFFORTS))
    return False if effort == "none" else str(value)


def _checked_source(name: str, value: object) -> str:
    source = checks.text(name, value)
    if len(source) > _MAX_GRAMMAR_LENGTH:
        raise ArgumentError(f"{name} may have {_MAX_GRAMMAR_LENGTH:,} characters at most. Simplify it.")
    return source
