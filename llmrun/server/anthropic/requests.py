"""Translates a request of Anthropic's Messages API into the Python API's arguments."""

import re
from collections.abc import Iterator
from typing import Any

import pydantic

from llmrun import ArgumentError, Model
from llmrun.chat.messages import MAX_MESSAGES, text_of
from llmrun.config.checks import brief, integer, one_of
from llmrun.config.sampling_params import SETTINGS
from llmrun.server import openapi
from llmrun.server.http import Body, Items, Json
from llmrun.server.request_fields import Unsupported, optional_object, schema_of_format, supported_fields

_METADATA = ("metadata", "cache_control", "service_tier", "speed", "inference_geo", "user_profile_id", "workspace_id")
_UNSUPPORTED: Unsupported = {
    "mcp_servers": ([],),
    "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    "n": (1,),
    "logprobs": (),
    "top_logprobs": (),
    "prompt_logprobs": (),
}
_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict")
_TOOL_METADATA = ("cache_control", "eager_input_streaming", "defer_loading")
_TOOL_UNSUPPORTED: Unsupported = {"allowed_callers": (["direct"],), "input_examples": ([],)}
_TOOL_CHOICE_MODES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code puts a line first that changes with every request, and would leave nothing to find in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# A budget for thinking is no hard limit here. It only chooses an effort.
_MAX_LOW_EFFORT_TOKENS = 4096
_MAX_MEDIUM_EFFORT_TOKENS = 16384


class InputMessage(Body, extra="ignore"):
    """Holds one message, whose content is a text or a list of blocks."""

    role: str
    content: str | Items[dict[str, Any]]


class CountRequest(Body, extra="allow"):
    """Holds the body of /v1/messages/count_tokens, which is all that decides a prompt."""

    messages: Items[InputMessage] = pydantic.Field(max_length=MAX_MESSAGES)
    model: str | None = None
    system: str | Items[dict[str, Any]] | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None

    def conversation(self) -> list[Json]:
        """Returns the system prompt and the messages as chat messages."""
        system = _BILLING_LINE.sub("", text_of("system", self.system or "", is_newest=False))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _chat_messages(f"messages[{index}]", message, is_newest=message is self.messages[-1])
        return messages

    def chat_options(self, model: Model) -> Json:
        """Returns the Python API's keywords for tools, structured output and reasoning."""
        output_config = supported_fields(self.output_config, ("effort", "format"))
        choice = self.tool_choice or {"type": "auto"}
        choice_type = one_of("tool_choice.type", choice.get("type"), (*_TOOL_CHOICE_MODES, "tool"))
        return {
            "tools": [_function_tool(each) for each in self.tools or ()],
            "tool_choice": {"name": choice.get("name")} if choice_type == "tool" else _TOOL_CHOICE_MODES[choice_type],
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "schema": schema_of_format("output_config.format", output_config.get("format", self.output_format)),
            "reasoning": self._reasoning(output_config.get("effort"), model),
            "continue_final_message": bool(self.messages) and self.messages[-1].role == "assistant",
        }

    def sampling_options(self) -> Json:
        """Returns the sampling settings among the undeclared fields. Raises ArgumentError for an unsupported one."""
        return supported_fields(self.model_extra, SETTINGS, _METADATA, _UNSUPPORTED)

    def _reasoning(self, effort: object, model: Model) -> object:
        """Returns the `reasoning` keyword. It is off unless asked for, and a model that can't think just answers."""
        thinking = self.thinking or {"type": "disabled"}
        kind = one_of("thinking.type", thinking.get("type"), ("enabled", "disabled", "adaptive", "between_tools"))
        if kind == "enabled" and effort is None:
            effort = _effort_for_budget(integer("thinking.budget_tokens", thinking.get("budget_tokens"), 1))
        if kind == "disabled" or "thinking" not in model.info().capabilities:
            return False
        return effort or True


class MessagesRequest(CountRequest):
    """Holds the body of /v1/messages."""

    openapi_fields = openapi.sampling_fields(without=_UNSUPPORTED)

    stop_sequences: Items[str] | None = None
    stream: bool | None = None

    @property
    def omits_thinking(self) -> bool:
        """Returns whether the model's reasoning is to be left out of the reply."""
        return (self.thinking or {}).get("display") == "omitted"


def _effort_for_budget(budget_tokens: int) -> str:
    if budget_tokens <= _MAX_LOW_EFFORT_TOKENS:
        return "low"
    if budget_tokens <= _MAX_MEDIUM_EFFORT_TOKENS:
        return "medium"
    return "high"


def _function_tool(tool: Json) -> Json:
    """Returns a tool in OpenAI's form. Raises ArgumentError for one that Anthropic's servers would run."""
    if tool.get("type") not in (None, "custom"):
        raise ArgumentError(f"The tool of type {brief(tool['type'])} is Anthropic's own. Leave it out.")
    fields = supported_fields(tool, _TOOL_FIELDS, _TOOL_METADATA, _TOOL_UNSUPPORTED)
    parameters = fields.pop("input_schema", None)
    return {"parameters": parameters, **fields, "type": "function"}


def _chat_messages(name: str, message: InputMessage, is_newest: bool) -> Iterator[Json]:
    """Yields a chat message for each tool result in the message, and then one for the rest. `name` is for errors."""
    one_of(f"{name}.role", message.role, ("user", "assistant", "system"))
    blocks = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    parts = []
    reasoning = []
    calls = []
    has_results = False
    for block in blocks:
        match block.get("type"):
            case "tool_result":
                text = text_of(f"A tool_result in {name}", block.get("content") or "", is_newest=is_newest)
                if block.get("is_error"):
                    text = f"Error: {text}"
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
                has_results = True
            case "tool_use":
                arguments = optional_object(f"An input in {name}", block.get("input"))
                calls.append({"id": block.get("id"), "function": {"name": block.get("name"), "arguments": arguments}})
            case "thinking" | "redacted_thinking":
                reasoning.append(text_of(f"The thinking in {name}", block.get("thinking", ""), is_newest=False))
            case _:
                parts.append(block)
    if parts or not has_results:
        text = text_of(f"{name}.content", parts, is_newest=is_newest)
        yield {"role": message.role, "content": text, "reasoning_content": "".join(reasoning), "tool_calls": calls}
