"""Translates a request of OpenAI's Responses API into the Python API's arguments.

Nothing is stored, so each request brings the whole conversation.
"""

from typing import Any

from llmrun import ArgumentError, Model
from llmrun.chat.messages import text_of
from llmrun.config.checks import brief, text
from llmrun.config.sampling_params import SETTINGS
from llmrun.server.chat_fields import known_parts, known_tool_choice, known_tools
from llmrun.server.http import Body, Items, Json
from llmrun.server.ignored_fields import note_ignored
from llmrun.server.openai.requests import METADATA, StreamOptions
from llmrun.server.openai.responses_replies import NAMESPACE_SEPARATOR
from llmrun.server.reasoning_fields import ReasoningFields
from llmrun.server.request_fields import ONE_PLAIN_CHOICE, Unsupported, supported_fields
from llmrun.server.sampling_fields import FORMAT_FIELDS, pop_format_keywords, sampling_keywords

_UNSUPPORTED: Unsupported = {
    **ONE_PLAIN_CHOICE,
    "background": (False,),
    "prompt": (),  # a template that OpenAI stores
}
_STATEFUL_FIELDS = ("previous_response_id", "conversation")
_NOT_STORED = "llmrun stores no responses. Send the whole conversation as input, with store set to false."
_METADATA = (*METADATA, "client_metadata")
_ECHOED_FIELDS = {
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"),
    *SETTINGS,
    *_METADATA,
}
# The fields of each type of input item that llmrun reads.
_ITEM_FIELDS = {
    "message": ("role", "content"),
    "reasoning": ("content", "summary"),
    "function_call": ("call_id", "namespace", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "namespace", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "additional_tools": ("role", "tools"),
}
_ITEM_METADATA = ("type", "id", "status", "encrypted_content")


class TextOptions(Body):
    """Says what form the reply's text has."""

    format: dict[str, Any] | None = None


class ResponsesRequest(ReasoningFields, extra="allow"):
    """Holds the body of /v1/responses. The undeclared fields are checked by `options`."""

    input: str | Items[dict[str, Any]]
    model: str | None = None
    instructions: str | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    max_output_tokens: int | None = None
    text: TextOptions | None = None
    include: Items[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def conversation(self) -> list[Json]:
        """Returns the instructions and the input items as chat messages."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self._items()):
            _add_item(messages, f"input[{index}]", item)
        return messages

    def options(self, model: Model) -> Json:
        """Returns the keywords for the Python API. Raises ArgumentError for a field that llmrun doesn't support."""
        extra = self.model_extra or {}
        for name in _STATEFUL_FIELDS:
            if extra.get(name):
                raise ArgumentError(f"{name} can't be used: {_NOT_STORED}")
        if "message.output_text.logprobs" in (self.include or ()):
            raise ArgumentError("This route gives no logprobs. Use /v1/chat/completions for them.")
        keywords = sampling_keywords(extra, FORMAT_FIELDS, (*_METADATA, *_STATEFUL_FIELDS), _UNSUPPORTED)
        keywords |= pop_format_keywords(keywords, {"text.format": self.text and self.text.format})
        if self.max_output_tokens is not None:
            keywords["max_tokens"] = self.max_output_tokens
        keywords |= self.reasoning_keywords(model)
        return keywords | {
            "tools": self._functions(),
            "tool_choice": known_tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "continue_final_message": self.continue_final_message,
            "add_generation_prompt": self.add_generation_prompt,
        }

    def echoed_fields(self) -> Json:
        """Returns the fields that the response object repeats. `reasoning` and `text` have their hints too."""
        echoed = self.model_dump(include=_ECHOED_FIELDS, exclude_none=True)
        for name, given in {"reasoning": self.reasoning, "text": self.text}.items():
            if given is not None:
                echoed[name] = given.model_dump(exclude_unset=True) | (given.model_extra or {})
        return echoed

    def _items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def _functions(self) -> Any:
        """Returns the functions among the request's tools, and among those that its input items add."""
        groups = [
            {"tools": self.tools or []},
            *(each for each in self._items() if each.get("type") == "additional_tools"),
        ]
        return known_tools([tool for group in groups for tool in _members(group)])


def _members(group: Json) -> list[Json]:
    """Returns the `tools` of a request or a namespace. Those of a namespace within it come under their full names."""
    given = group.get("tools")
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise ArgumentError(f"tools must be a list of objects, not {brief(given)}.")
    tools = []
    for tool in given:
        if tool.get("type") == "namespace":
            supported_fields(tool, ("type", "name", "tools"), ("description",), where="tools[]")
            tools += [each | {"name": _full_name(tool.get("name"), each)} for each in _members(tool)]
        else:
            tools.append(tool)
    return tools


def _full_name(namespace: object, function: Json) -> object:
    return f"{namespace}{NAMESPACE_SEPARATOR}{function.get('name')}" if namespace else function.get("name")


def _add_item(messages: list[Json], name: str, item: Json) -> None:
    """Adds an input item to the messages. `name` is for errors.

    An assistant's reasoning, text and calls are separate items, and become one message.
    """
    kind = text(f"{name}.type", item.get("type") or "message")
    if kind == "item_reference":
        raise ArgumentError(f"{name} is an item_reference, but {_NOT_STORED}")
    if kind not in _ITEM_FIELDS:
        if not kind.endswith(("_call", "_output")):
            raise ArgumentError(f"{name} has type {brief(kind)}. llmrun reads messages, reasoning and function calls.")
        note_ignored(f"input[{kind}]")  # an earlier use of one of OpenAI's own tools, in a conversation begun there
        return
    item = supported_fields(item, _ITEM_FIELDS[kind], _ITEM_METADATA, where="input[]")
    match kind:
        case "message":
            content = known_parts(item.get("content"), "input[].content[]")
            if item.get("role") == "assistant":
                _add_text(messages, "content", text_of(f"{name}.content", content or ""))
            else:
                messages.append({"role": item.get("role"), "content": content})
        case "reasoning":
            if reasoning := _reasoning_text(name, item):  # OpenAI's own is encrypted
                _add_text(messages, "reasoning_content", reasoning)
        case "function_call" | "custom_tool_call":
            arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
            function = {"name": _full_name(item.get("namespace"), item), "arguments": arguments}
            call = {"id": item.get("call_id"), "function": function}
            _assistant_message(messages, is_for_call=True)["tool_calls"].append(call)
        case "function_call_output" | "custom_tool_call_output":
            content = known_parts(item.get("output"), "input[].output[]")
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})


def _add_text(messages: list[Json], key: str, addition: str) -> None:
    message = _assistant_message(messages, is_for_call=False)
    message[key] = "\n".join(filter(None, [message.get(key), addition]))


def _assistant_message(messages: list[Json], is_for_call: bool) -> Json:
    """Returns the message that an assistant's item belongs to, and appends a new one if need be.

    A call joins any assistant's message before it. Reasoning and text join one that has no text yet, or that has
    calls, since nothing may come between those and their results.
    """
    if messages and messages[-1]["role"] == "assistant":
        last = messages[-1]
        if is_for_call or last["tool_calls"] or not last["content"]:
            return last
    messages.append({"role": "assistant", "content": None, "tool_calls": []})
    return messages[-1]


def _reasoning_text(name: str, item: Json) -> str:
    parts = item.get("content") or item.get("summary") or []
    if isinstance(parts, list):
        parts = [each | {"type": "text"} for each in parts if isinstance(each, dict)]
    return text_of(f"{name}.content", known_parts(parts, "input[].content[]"))
