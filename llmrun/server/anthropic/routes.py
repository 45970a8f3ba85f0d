"""Anthropic's Messages API: its routes and requests."""

import re
from collections.abc import Iterator
from typing import Any

import pydantic
from fastapi import APIRouter, Response

from llmrun import ArgumentError, Model, Pool
from llmrun.chat.messages import MAX_MESSAGES, text_of
from llmrun.config.checks import brief, integer, one_of
from llmrun.config.sampling_params import SETTINGS
from llmrun.server import openapi
from llmrun.server.anthropic.replies import MessageFormat
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Body, Items, Json, json_response, name_for, posted
from llmrun.server.request_fields import Neutral, an_object, honoured, schema_in

_METADATA = ("metadata", "cache_control", "service_tier", "speed", "inference_geo", "user_profile_id", "workspace_id")
_NEUTRAL: Neutral = {
    "mcp_servers": ([],),
    "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    "n": (1,),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs"), ()),
}
_TOOL_METADATA = ("cache_control", "eager_input_streaming", "defer_loading")
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
# Claude Code puts a line first that changes with every request, and would leave nothing to find in the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BUDGETS = ((4096, "low"), (16384, "medium"))


class InputMessage(Body, extra="ignore"):
    role: str
    content: str | Items[dict[str, Any]]


class CountRequest(Body, extra="allow"):
    messages: Items[InputMessage] = pydantic.Field(max_length=MAX_MESSAGES)
    model: str | None = None
    system: str | Items[dict[str, Any]] | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None

    def conversation(self) -> list[Json]:
        system = _BILLING.sub("", text_of("system", self.system or "", is_newest=False))
        turns = (
            _messages(f"messages[{index}]", turn, turn is self.messages[-1]) for index, turn in enumerate(self.messages)
        )
        return [*[{"role": "system", "content": system}] * bool(system), *(each for turn in turns for each in turn)]

    def options(self, model: Model) -> Json:
        choice, config = (
            self.tool_choice or {"type": "auto"},
            honoured(self.output_config, ("effort", "format"), (), {}),
        )
        mode = _CHOICES[one_of("tool_choice.type", choice.get("type"), _CHOICES)]
        return {
            "tools": list(map(_tool, self.tools or ())),
            "tool_choice": mode or {"name": choice.get("name")},
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "schema": schema_in("output_config.format", config.get("format", self.output_format)),
            "reasoning": self._reasoning(config.get("effort"), model),
            "continue_final_message": bool(self.messages) and self.messages[-1].role == "assistant",
        }

    def settings(self) -> Json:
        return honoured(self.model_extra, SETTINGS, _METADATA, _NEUTRAL)

    def _reasoning(self, effort: object, model: Model) -> object:
        """Here it is off unless it is asked for, and even then a model need not think."""
        thinking = self.thinking or {"type": "disabled"}
        kind = one_of("thinking.type", thinking.get("type"), ("enabled", "disabled", "adaptive", "between_tools"))
        if kind == "enabled" and effort is None:
            budget = integer("thinking.budget_tokens", thinking.get("budget_tokens"), 1)
            effort = next((name for most, name in _BUDGETS if budget <= most), "high")
        return kind != "disabled" and "thinking" in model.info().capabilities and (effort or True)


class MessagesRequest(CountRequest):
    described = {name: each for name, each in openapi.settings().items() if name not in _NEUTRAL}  # noqa: RUF012

    stop_sequences: Items[str] | None = None
    stream: bool | None = None


def routes(pool: Pool) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")

    @posted(router, "", MessagesRequest)
    def create(body: MessagesRequest) -> Response:
        model = pool.get(body.model or None)
        options: Json = {"stop": body.stop_sequences} | body.settings() | body.options(model)
        stream = model.stream(body.conversation(), **options)
        omits_thinking = (body.thinking or {}).get("display") == "omitted"
        format = MessageFormat(name_for(model, body.model), stream, omits_thinking)
        return GenerationResponse([stream], format, bool(body.stream))

    @posted(router, "/count_tokens", CountRequest)
    def count(body: CountRequest) -> Response:
        model, _ = pool.get(body.model or None), body.settings()
        return json_response({"input_tokens": model.count_tokens(body.conversation(), **body.options(model))})

    return router


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise ArgumentError(f"The tool of type {brief(tool['type'])} is Anthropic's own. Leave it out.")
    known = ("type", "name", "description", "input_schema", "strict")
    fields = honoured(tool, known, _TOOL_METADATA, {"allowed_callers": (["direct"],), "input_examples": ([],)})
    return {"parameters": fields.pop("input_schema", None), **fields, "type": "function"}


def _messages(name: str, turn: InputMessage, is_newest: bool) -> Iterator[Json]:
    """Each result of a tool becomes a message of its own."""
    one_of(f"{name}.role", turn.role, ("user", "assistant", "system"))
    blocks = [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content
    parts, thoughts, calls, has_results = [], [], [], False
    for block in blocks:
        match block.get("type"):
            case "tool_result":
                text = text_of(f"A tool_result in {name}", block.get("content") or "", is_newest=is_newest)
                text = f"Error: {text}" if block.get("is_error") else text
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
                has_results = True
            case "tool_use":
                function = {
                    "name": block.get("name"),
                    "arguments": an_object(f"An input in {name}", block.get("input")),
                }
                calls.append({"id": block.get("id"), "function": function})
            case "thinking" | "redacted_thinking":
                thoughts.append(text_of(f"The thinking in {name}", block.get("thinking", ""), is_newest=False))
            case _:
                parts.append(block)
    if parts or not has_results:
        text = text_of(f"{name}.content", parts, is_newest=is_newest)
        yield {"role": turn.role, "content": text, "reasoning_content": "".join(thoughts), "tool_calls": calls}
