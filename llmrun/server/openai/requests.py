"""Translates OpenAI's chat and completion requests into the Python API's arguments.

Sampling settings pass through by name, and the Python API checks them.
"""

from typing import Any, ClassVar

import pydantic

from llmrun import ArgumentError
from llmrun.config.checks import INT32_MAX
from llmrun.config.sampling_params import MAX_CHOICES, MAX_TOP_LOGPROBS, SETTINGS
from llmrun.server import limits, openapi
from llmrun.server.chat_fields import known_tools
from llmrun.server.http import Body, Json
from llmrun.server.openapi import FLAG, OBJECT, TEXT
from llmrun.server.request_fields import (
    Unsupported,
    as_batch,
    optional_object,
    schema_of_format,
    supported_fields,
    value_of_synonyms,
)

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
_UNSUPPORTED: Unsupported = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    "best_of": (1,),
    "typical_p": (1,),
    "mirostat": (0,),
    "xtc_probability": (0,),
    "prompt_logprobs": (),
}
_MAX_TOKENS_SYNONYMS = ("max_completion_tokens", "n_predict")
_STRUCTURED_OUTPUT_FIELDS = {"response_format": OBJECT, "json_schema": OBJECT, "grammar": TEXT, "regex": TEXT}


class StreamOptions(Body):
    """Says what a stream carries besides the reply."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # ignored: it pads against eavesdroppers on OpenAI's own network


class GenerationRequest(Body, extra="allow"):
    """Holds what chat and completion requests share. The undeclared fields are checked by `options`."""

    own_fields: ClassVar[Json] = {}  # the undeclared fields that only this subclass takes, with their schemas

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self) -> Json:
        """Returns the keywords for the Python API. Raises ArgumentError for a field that llmrun doesn't support."""
        known = [*SETTINGS, *_MAX_TOKENS_SYNONYMS, *_STRUCTURED_OUTPUT_FIELDS, *self.own_fields]
        given = supported_fields(self.model_extra, known, METADATA, _UNSUPPORTED)
        token_limits = {name: given.pop(name, None) for name in ("max_tokens", *_MAX_TOKENS_SYNONYMS)}
        max_tokens = value_of_synonyms("limits", token_limits)
        if max_tokens == -1:  # llama-server's "no limit"
            max_tokens = INT32_MAX
        schemas = {
            "response_format": schema_of_format("response_format", given.pop("response_format", None)),
            "json_schema": given.pop("json_schema", None),
        }
        schema = value_of_synonyms("schemas", schemas)
        return given | {"max_tokens": max_tokens, "schema": schema, "grammar": given.get("grammar") or None}


class ChatCompletionRequest(GenerationRequest):
    """Holds the body of /v1/chat/completions, whose messages already have the Python API's form."""

    own_fields: ClassVar[Json] = {
        "tools": {"type": "array", "items": OBJECT},
        "tool_choice": {"anyOf": [TEXT, OBJECT]},
        "parallel_tool_calls": FLAG,
        "continue_final_message": FLAG,
        "reasoning_effort": TEXT,
        "chat_template_kwargs": OBJECT,
    }
    openapi_fields = openapi.sampling_fields() | _STRUCTURED_OUTPUT_FIELDS | own_fields | {"messages": openapi.MESSAGES}

    messages: list[Any]

    def options(self) -> Json:
        given = super().options()
        given["tools"] = known_tools(given.get("tools"))
        template_kwargs = optional_object("chat_template_kwargs", given.pop("chat_template_kwargs", None))
        switches = supported_fields(template_kwargs, ("enable_thinking", "reasoning_effort"))
        effort = given.pop("reasoning_effort", switches.get("reasoning_effort"))
        enable_thinking = switches.get("enable_thinking")
        if effort is None or enable_thinking is False:
            return given | {"reasoning": enable_thinking}
        return given | {"reasoning": effort}


class CompletionRequest(GenerationRequest):
    """Holds the body of /v1/completions. Here `logprobs` is a count, which the Python API calls `top_logprobs`."""

    openapi_fields = openapi.sampling_fields(without=["logprobs"]) | _STRUCTURED_OUTPUT_FIELDS

    prompt: Any
    logprobs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        """Returns the prompts, and checks the limits that count all of them together."""
        prompts = as_batch("prompt", self.prompt, MAX_CHOICES)
        extra = self.model_extra or {}
        n = extra.get("n")
        if isinstance(n, int) and n <= MAX_CHOICES and n * len(prompts) > limits.CHOICES:
            raise ArgumentError(f"That asks for {n * len(prompts)} choices in all. Ask for {limits.CHOICES} at most.")
        biases = extra.get("logit_bias")
        if isinstance(biases, dict | list) and len(biases) * len(prompts) > limits.BIASES:
            raise ArgumentError(f"logit_bias counts for each prompt, and may have {limits.BIASES:,} entries in all.")
        return prompts

    def options(self) -> Json:
        if self.echo and self.stream:
            raise ArgumentError("llmrun doesn't support echo in a stream. Leave one of them out.")
        options = super().options()
        if self.logprobs is not None:
            options |= {"logprobs": True, "top_logprobs": self.logprobs, "prompt_logprobs": bool(self.echo)}
        return options
