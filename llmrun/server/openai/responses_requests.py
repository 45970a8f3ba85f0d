"""OpenAI's Responses API: its route and requests. Nothing is stored, so each request brings the whole conversation."""

from typing import Any

from fastapi import APIRouter, Response

from llmrun import ArgumentError, Pool
from llmrun.chat.messages import text_of
from llmrun.config.checks import brief
from llmrun.config.sampling_params import SETTINGS
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Body, Items, Json, name_for, posted
from llmrun.server.openai.requests import METADATA, StreamOptions
from llmrun.server.openai.responses_replies import NAMESPACE_MARK, ResponsesFormat
from llmrun.server.request_fields import Neutral, honoured, schema_in

_NEUTRAL: Neutral = {
    "background": (False,),
    "truncation": ("disabled",),
    "n": (1,),
    "top_logprobs": (0,),
    **dict.fromkeys(("logprobs", "prompt_logprobs", "max_tokens"), ()),
}
_STATE = ("previous_response_id", "conversation")
_NOT_STORED = "llmrun stores no responses. Send the whole conversation as input, with store set to false."


class ResponsesRequest(Body, extra="allow"):
    input: str | Items[dict[str, Any]]
    model: str | None = None
    instructions: str | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    include: Items[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def conversation(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        ):
            _add(messages, f"input[{index}]", item)
        return messages

    def options(self) -> Json:
        if state := [name for name in _STATE if (self.model_extra or {}).get(name)]:
            raise ArgumentError(f"{state[0]} can't be used: {_NOT_STORED}")
        if "message.output_text.logprobs" in (self.include or ()):
            raise ArgumentError("This route gives no logprobs. Use /v1/chat/completions for them.")
        reasoning = honoured(self.reasoning, ("effort",), ("summary", "generate_summary", "context"), {})
        text = honoured(self.text, ("format",), (), {"verbosity": ("medium",)})
        return honoured(self.model_extra, SETTINGS, (*METADATA, "client_metadata"), _NEUTRAL) | {
            "tools": [each for tool in self.tools or () for each in _functions(tool)],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_output_tokens,
            "reasoning": reasoning.get("effort"),
            "schema": schema_in("text.format", text.get("format")),
        }


def routes(pool: Pool) -> APIRouter:
    router = APIRouter()

    @posted(router, "/v1/responses", ResponsesRequest)
    def create(body: ResponsesRequest) -> Response:
        model = pool.get(body.model or None)
        stream = model.stream(body.conversation(), **body.options())
        asked = body.model_dump(exclude={"input", "stream", "stream_options", "include"}, exclude_none=True)
        return GenerationResponse(
            [stream], ResponsesFormat(asked | {"model": name_for(model, body.model)}), bool(body.stream)
        )

    return router


def _functions(tool: Json) -> list[Json]:
    members = tool.get("tools")
    if (
        tool.get("type") == "namespace"
        and isinstance(members, list)
        and all(isinstance(each, dict) for each in members)
    ):
        return [one for each in members for one in _functions(each | {"name": _full_name(tool.get("name"), each)})]
    return [
        honoured(tool, tool, ("defer_loading", "output_schema"), {"allowed_callers": (["direct"],), "async": (False,)})
    ]


def _full_name(namespace: object, function: Json) -> object:
    return f"{namespace}{NAMESPACE_MARK}{function.get('name')}" if namespace else function.get("name")


def _add(messages: list[Json], name: str, item: Json) -> None:
    """An assistant's reasoning, text and calls are items in that order, and become one message."""

    def reply(*later: str) -> Json:
        if not (messages and messages[-1]["role"] == "assistant") or any(map(messages[-1].get, later)):
            messages.append({"role": "assistant", "content": None, "tool_calls": []})
        return messages[-1]

    match item.get("type") or "message":
        case "message" if item.get("role") == "assistant":
            reply("content", "tool_calls")["content"] = item.get("content")
        case "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            texts = (
                [each | {"type": "text"} for each in parts if isinstance(each, dict)]
                if isinstance(parts, list)
                else parts
            )
            reply("content", "tool_calls")["reasoning_content"] = text_of(f"{name}.content", texts, is_newest=False)
        case "function_call":
            function = {"name": _full_name(item.get("namespace"), item), "arguments": item.get("arguments")}
            reply()["tool_calls"].append({"id": item.get("call_id"), "function": function})
        case "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        case "item_reference":
            raise ArgumentError(f"{name} is an item_reference, but {_NOT_STORED}")
        case kind:
            raise ArgumentError(f"{name} has type {brief(kind)}. llmrun reads messages, reasoning and function calls.")
