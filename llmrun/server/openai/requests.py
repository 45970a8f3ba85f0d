"""Translates OpenAI's chat and completion requests into the Python API's arguments."""

from typing import Any, ClassVar

import pydantic

from llmrun import ArgumentError, Model
from llmrun.config.sampling_params import MAX_CHOICES, MAX_TOP_LOGPROBS
from llmrun.server import limits, openapi
from llmrun.server.chat_fields import known_messages, known_tool_choice, known_tools
from llmrun.server.http import Body, Json
from llmrun.server.openapi import FLAG, OBJECT, TEXT
from llmrun.server.prompts import check_choices, prompts_of
from llmrun.server.reasoning_fields import ReasoningFields
from llmrun.server.request_fields import Unsupported
from llmrun.server.sampling_fields import FORMAT_FIELDS, pop_format_keywords, sampling_keywords

METADATA = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)
_CHAT_FIELDS = {
    "tools": {"type": "array", "items": OBJECT},
    "tool_choice": {"anyOf": [TEXT, OBJECT]},
    "parallel_tool_calls": FLAG,
    "continue_final_message": FLAG,
    "add_generation_prompt": FLAG,
}


class StreamOptions(Body):
    """Says what a stream carries besides the reply."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # ignored: it pads against eavesdroppers on OpenAI's own network


class GenerationRequest(Body, extra="allow"):
    """Holds what chat and completion requests share. The undeclared fields are checked by `_keywords`."""

    own_fields: ClassVar[Json] = {}  # the undeclared fields that only this subclass takes, with their schemas
    unsupported: ClassVar[Unsupported] = {}

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _keywords(self) -> Json:
        """Returns the undeclared fields as keywords. Raises ArgumentError for one that llmrun doesn't support."""
        keywords = sampling_keywords(self.model_extra, [*FORMAT_FIELDS, *self.own_fields], METADATA, self.unsupported)
        keywords |= pop_format_keywords(keywords)
        return keywords


class ChatCompletionRequest(ReasoningFields, GenerationRequest, extra="allow"):
    """Holds the body of /v1/chat/completions, whose messages have nearly the Python API's form."""

    own_fields = _CHAT_FIELDS
    unsupported: ClassVar[Unsupported] = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "suffix": ("",),
        "echo": (False,),
        "prompt_logprobs": (False,),
        "add_special_tokens": (False,),
        "chat_template": ("",),
        "documents": ([],),
        "reasoning_format": ("auto", "deepseek", "parsed"),  # the others leave the reasoning in the content
    }
    openapi_fields = openapi.sampling_fields() | FORMAT_FIELDS | _CHAT_FIELDS | {"messages": openapi.MESSAGES}

    messages: list[Any]

    def conversation(self) -> list[Any]:
        """Returns the messages without their unknown fields."""
        return known_messages(self.messages)

    def options(self, model: Model) -> Json:
        """Returns the keywords for `Model.stream`."""
        keywords = self._keywords() | self.reasoning_keywords(model)
        keywords["tools"] = known_tools(keywords.get("tools"))
        keywords["tool_choice"] = known_tool_choice(keywords.get("tool_choice"))
        return keywords


class CompletionRequest(GenerationRequest):
    """Holds the body of /v1/completions. Here `logprobs` is a count, which the Python API calls `top_logprobs`."""

    unsupported: ClassVar[Unsupported] = {
        "prompt_logprobs": (False,),
        "add_special_tokens": (True,),
        "prompt_embeds": (),
    }
    openapi_fields = openapi.sampling_fields(without=["logprobs"]) | FORMAT_FIELDS

    prompt: Any
    suffix: str | None = None
    logprobs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None

    def prompts(self, model: Model, options: Json) -> list[Any]:
        """Returns the prompts, and checks the limits that count all of them together."""
        prompts = prompts_of(model, "prompt", self.prompt, MAX_CHOICES)
        n = options.get("n")
        if isinstance(n, int) and n <= MAX_CHOICES:
            check_choices(n * len(prompts))
        biases = options.get("logit_bias")
        if isinstance(biases, dict | list) and len(biases) * len(prompts) > limits.BIASES:
            raise ArgumentError(f"logit_bias counts for each prompt, and may have {limits.BIASES:,} entries in all.")
        return prompts

    def options(self) -> Json:
        """Returns the keywords for `Model.stream_completion`."""
        if self.echo and self.stream:
            raise ArgumentError("llmrun doesn't support echo in a stream. Leave one of them out.")
        if self.echo and self.suffix:
            raise ArgumentError("llmrun doesn't support echo with a suffix. Leave one of them out.")
        options = self._keywords() | {"suffix": self.suffix or None}
        if self.logprobs is not None:
            options |= {"logprobs": True, "top_logprobs": self.logprobs, "prompt_logprobs": bool(self.echo)}
        return options
