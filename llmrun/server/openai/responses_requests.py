"""Translates a request of OpenAI's Responses API into the Python API's arguments.

Nothing is stored, so each request brings the whole conversation.
"""

from typing import Any

from llmrun import ArgumentError
from llmrun.chat.messages import text_of
from llmrun.config.checks import brief
from llmrun.config.sampling_params import SETTINGS
from llmrun.server.http import Body, Items, Json
from llmrun.server.openai.requests import METADATA, StreamOptions
from llmrun.server.openai.responses_replies import NAMESPACE_SEPARATOR
from llmrun.server.request_fields import Unsupported, schema_of_format, supported_fields

_UNSUPPORTED: Unsupported = {
    "background": (False,),
    "truncation": ("disabled",),
    "n": (1,),
    "top_logprobs": (0,),
    "logprobs": (),
    "prompt_logprobs": (),
    "max_tokens": (),
}
_TOOL_METADATA = ("defer_loading", "output_schema")
_TOOL_UNSUPPORTED: Unsupported = {"allowed_callers": (["direct"],), "async": (False,)}
_STATEFUL_FIELDS = ("previous_response_id", "conversation")
_NOT_STORED = "llmrun stores no responses. Send the whole conversation as input, with store set to false."


class ResponsesRequest(Body, extra="allow"):
    """Holds the body of /v1/responses. The undeclared fields are checked by `options`."""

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
        """Returns the instructions and the input items as chat messages."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            _add_item(messages, f"input[{index}]", item)
        return messages

    def options(self) -> Json:
        """Returns the keywords for the Python API. Raises ArgumentError for a field that llmrun doesn't support."""
        extra = self.model_extra or {}
        for name in _STATEFUL_FIELDS:
            if extra.get(name):
                raise ArgumentError(f"{name} can't be used: {_NOT_STORED}")
        if "message.output_text.logprobs" in (self.include or ()):
            raise ArgumentError("This route gives no logprobs. Use /v1/chat/completions for them.")
        reasoning = supported_fields(self.reasoning, ("effort",), ignored=("summary", "generate_summary", "context"))
        text = supported_fields(self.text, ("format",), unsupported={"verbosity": ("medium",)})
        settings = supported_fields(extra, SETTINGS, (*METADATA, "client_metadata"), _UNSUPPORTED)
        return settings | {
            "tools": [function for tool in self.tools or () for function in _functions(tool)],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_output_tokens,
            "reasoning": reasoning.get("effort"),
            "schema": schema_of_format("text.format", text.get("format")),
        }

    def echoed_fields(self) -> Json:
        """Returns the fields that the response object repeats."""
        return self.model_dump(exclude={"input", "stream", "stream_options", "include"}, exclude_none=True)


def _functions(tool: Json) -> list[Json]:
    """Returns the tool itself, or a namespace's functions under their full names."""
    members = tool.get("tools")
    is_namespace = tool.get("type") == "namespace"
    if is_namespace and isinstance(members, list) and all(isinstance(each, dict) for each in members):
        functions = []
        for member in members:
            functions += _functions(member | {"name": _full_name(tool.get("name"), member)})
        return functions
    # Every field counts as known here, since the Python API checks those that remain.
    return [supported_fields(tool, tool.keys(), _TOOL_METADATA, _TOOL_UNSUPPORTED)]


def _full_name(namespace: object, function: Json) -> object:
    return f"{namespace}{NAMESPACE_SEPARATOR}{function.get('name')}" if namespace else function.get("name")


def _add_item(messages: list[Json], name: str, item: Json) -> None:
    """Adds an input item to the messages. `name` is for errors.

    An assistant's reasoning, text and calls are separate items in that order, and become one message.
    """
    match item.get("type") or "message":
        case "message" if item.get("role") == "assistant":
            _assistant_message(messages, is_for_call=False)["content"] = item.get("content")
        case "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        case "reasoning":
            _assistant_message(messages, is_for_call=False)["reasoning_content"] = _reasoning_text(name, item)
        case "function_call":
            function = {"name": _full_name(item.get("namespace"), item), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "function": function}
            _assistant_message(messages, is_for_call=True)["tool_calls"].append(call)
        case "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        case "item_reference":
            raise ArgumentError(f"{name} is an item_reference, but {_NOT_STORED}")
        case kind:
            raise ArgumentError(f"{name} has type {brief(kind)}. llmrun reads messages, reasoning and function calls.")


def _assistant_message(messages: list[Json], is_for_call: bool) -> Json:
    """Returns the message that an assistant's item belongs to, and appends a new one if need be.

    A call joins any assistant's message before it. Reasoning and text join only one that has no text or calls yet.
    """
    if messages and messages[-1]["role"] == "assistant":
        last = messages[-1]
        if is_for_call or not (last["content"] or last["tool_calls"]):
            return last
    messages.append({"role": "assistant", "content": None, "tool_calls": []})
    return messages[-1]


def _reasoning_text(name: str, item: Json) -> str:
    parts = item.get("content") or item.get("summary") or []
    if isinstance(parts, list):
        parts = [each | {"type": "text"} for each in parts if isinstance(each, dict)]
    return text_of(f"{name}.content", parts, is_newest=False)
