"""Translates a request of Anthropic's Messages API into the Python API's arguments."""

import json
import re
from typing import Any, Literal

import pydantic

from llmrun import Model
from llmrun.chat.messages import MAX_MESSAGES
from llmrun.config.checks import one_of, text
from llmrun.config.template_options import NO_BUDGET, TemplateOptions
from llmrun.runtime.info import spec_of
from llmrun.server import openapi
from llmrun.server.anthropic.content import chat_messages, text_of_blocks
from llmrun.server.chat_fields import TOOL_UNSUPPORTED, function_tools
from llmrun.server.http import Body, Items, Json
from llmrun.server.ignored_fields import note_ignored
from llmrun.server.reasoning_fields import ReasoningFields, level_of_effort
from llmrun.server.request_fields import ONE_PLAIN_CHOICE, Unsupported, supported_fields
from llmrun.server.sampling_fields import FORMAT_FIELDS, pop_format_keywords, sampling_keywords

_METADATA = ("metadata", "cache_control", "service_tier", "speed", "inference_geo", "user_profile_id", "workspace_id")
_UNSUPPORTED: Unsupported = {**ONE_PLAIN_CHOICE, "mcp_servers": ([],)}
_TOOL_FIELDS = ("name", "description", "input_schema", "strict", "input_examples")
_TOOL_METADATA = ("type", "cache_control", "eager_input_streaming", "defer_loading")
_TOOL_CHOICE_MODES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code puts a line first that changes with every request, and would leave nothing to find in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# A budget for thinking also chooses an effort, so that a model that has efforts aims at a fitting length.
_MAX_LOW_EFFORT_TOKENS = 4096
_MAX_MEDIUM_EFFORT_TOKENS = 16384


class InputMessage(Body):
    """Holds one message, whose content is a text or a list of blocks."""

    role: str
    content: str | Items[dict[str, Any]]


class ToolChoice(Body):
    """Says whether the model must call a tool, and which."""

    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | int | None = None


class OutputConfig(Body):
    """Says how hard the model thinks, and what form its text has."""

    effort: str | bool | None = None
    format: dict[str, Any] | None = None


class MessagesRequest(ReasoningFields, extra="allow"):
    """Holds the body of /v1/messages, or of its count_tokens. The undeclared fields are checked by `options`."""

    openapi_fields = openapi.sampling_fields(without=_UNSUPPORTED)

    messages: Items[InputMessage] = pydantic.Field(max_length=MAX_MESSAGES)
    model: str | None = None
    system: str | Items[dict[str, Any]] | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None
    stop_sequences: Items[str] | None = None
    stream: bool | None = None

    def conversation(self) -> list[Json]:
        """Returns the system prompt and the messages as chat messages."""
        system = text_of_blocks("system", self.system or "", "system[]")
        system = _BILLING_LINE.sub("", system)
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            role = one_of(f"messages[{index}].role", message.role, ("user", "assistant", "system"))
            messages += chat_messages(f"messages[{index}]", role, message.content, message is self.messages[-1])
        return messages

    def options(self, model: Model) -> Json:
        """Returns the keywords for the Python API. Raises ArgumentError for a field that llmrun doesn't support."""
        extra = dict(self.model_extra or {})
        if extra.get("stop") is None:
            extra["stop"] = self.stop_sequences
        elif self.stop_sequences:
            note_ignored("stop_sequences")
        keywords = sampling_keywords(extra, FORMAT_FIELDS, _METADATA, _UNSUPPORTED)
        format = self.output_config and self.output_config.format
        keywords |= pop_format_keywords(keywords, {"output_config.format": format, "output_format": self.output_format})
        keywords |= self.reasoning_keywords(model)
        if keywords["reasoning"] is None and not self._is_reasoning_chosen(model):
            keywords["reasoning"] = False
        choice = self.tool_choice or ToolChoice()
        return keywords | {
            "tools": [_function_tool(each) for each in function_tools(self.tools or (), "custom")],
            "tool_choice": {"name": choice.name} if choice.type == "tool" else _TOOL_CHOICE_MODES[choice.type],
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "continue_final_message": bool(self.messages) and self.messages[-1].role == "assistant",
        }

    def _levels(self) -> dict[str, bool | str | None]:
        """Adds the effort, which counts only beside `thinking`."""
        levels = super()._levels()
        given = self.output_config and self.output_config.effort
        if self.thinking and levels["thinking"]:
            effort = level_of_effort("output_config.effort", given)
            levels["thinking"] = _effort_for_budget(self.thinking.budget_tokens) if effort is None else effort
        elif given:
            note_ignored("effort", "output_config")
        return levels

    def _is_reasoning_chosen(self, model: Model) -> bool:
        """Returns whether the template's keywords or the model's defaults say how to reason. Otherwise it is off."""
        asked = TemplateOptions(chat_template_kwargs=self.chat_template_kwargs)
        return asked.over(spec_of(model.info()).options).effort is not None


def _effort_for_budget(budget_tokens: int | None) -> bool | str:
    if budget_tokens is None or budget_tokens == NO_BUDGET:
        return True
    if budget_tokens <= _MAX_LOW_EFFORT_TOKENS:
        return "low"
    if budget_tokens <= _MAX_MEDIUM_EFFORT_TOKENS:
        return "medium"
    return "high"


def _function_tool(tool: Json) -> Json:
    """Returns a tool in OpenAI's form, with its examples at the end of its description."""
    fields = supported_fields(tool, _TOOL_FIELDS, _TOOL_METADATA, TOOL_UNSUPPORTED, "tools[]")
    if examples := fields.pop("input_examples", None):
        description = text("A tool's description", fields.get("description", ""))
        fields["description"] = f"{description}\nExamples of input: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return {"parameters": fields.pop("input_schema", None), **fields}
