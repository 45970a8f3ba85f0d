"""The bodies of OpenAI's chat and completion requests. Settings pass by name, to be checked by the Python API."""

from typing import Any, ClassVar

import pydantic

from llmrun import ArgumentError
from llmrun.config.checks import INT32_MAX
from llmrun.config.sampling_params import MAX_CHOICES, MAX_TOP_LOGPROBS, SETTINGS
from llmrun.server import limits, openapi
from llmrun.server.http import Body, Json
from llmrun.server.openapi import FLAG, OBJECT, TEXT
from llmrun.server.request_fields import Neutral, agreed, an_object, honoured, schema_in

METADATA = (
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_NEUTRAL: Neutral = {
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
_MAX_TOKENS = ("max_tokens", "max_completion_tokens", "n_predict")
_FORMS = {"response_format": OBJECT, "json_schema": OBJECT, "grammar": TEXT, "regex": TEXT}


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding against eavesdroppers on OpenAI's own network


class _Generation(Body, extra="allow"):
    own_fields: ClassVar[Json] = {}

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self) -> Json:
        given = honoured(self.model_extra, [*SETTINGS, *_MAX_TOKENS[1:], *_FORMS, *self.own_fields], METADATA, _NEUTRAL)
        limit = agreed("limits", {name: given.pop(name, None) for name in _MAX_TOKENS})
        formatted = schema_in("response_format", given.pop("response_format", None))
        schema = agreed("schemas", {"response_format": formatted, "json_schema": given.pop("json_schema", None)})
        limit = INT32_MAX if limit == -1 else limit  # llama-server's "no limit"
        return given | {"max_tokens": limit, "schema": schema, "grammar": given.get("grammar") or None}


class ChatCompletionRequest(_Generation):
    own_fields: ClassVar[Json] = {
        "tools": {"type": "array", "items": OBJECT},
        "tool_choice": {"anyOf": [TEXT, OBJECT]},
        "parallel_tool_calls": FLAG,
        "continue_final_message": FLAG,
        "reasoning_effort": TEXT,
        "chat_template_kwargs": OBJECT,
    }
    described = openapi.settings() | _FORMS | own_fields | {"messages": openapi.MESSAGES}

    messages: list[Any]

    def options(self) -> Json:
        given = super().options()
        for_template = an_object("chat_template_kwargs", given.pop("chat_template_kwargs", None))
        switches = honoured(for_template, ("enable_thinking", "reasoning_effort"), (), {})
        effort = given.pop("reasoning_effort", switches.get("reasoning_effort"))
        is_on = switches.get("enable_thinking")
        return given | {"reasoning": is_on if effort is None or is_on is False else effort}


class CompletionRequest(_Generation):
    described = {name: each for name, each in (openapi.settings() | _FORMS).items() if name != "logprobs"}  # noqa: RUF012

    prompt: Any
    logprobs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        prompts, extra = several("prompt", self.prompt, MAX_CHOICES), self.model_extra or {}
        if isinstance(n := extra.get("n"), int) and n <= MAX_CHOICES and n * len(prompts) > limits.CHOICES:
            raise ArgumentError(f"That asks for {n * len(prompts)} choices in all. Ask for {limits.CHOICES} at most.")
        if isinstance(biases := extra.get("logit_bias"), dict | list) and len(biases) * len(prompts) > limits.BIASES:
            raise ArgumentError(f"logit_bias counts for each prompt, and may have {limits.BIASES:,} entries in all.")
        return prompts

    def options(self) -> Json:
        if self.echo and self.stream:
            raise ArgumentError("llmrun doesn't support echo in a stream. Leave one of them out.")
        scores = {"logprobs": True, "top_logprobs": self.logprobs, "prompt_logprobs": bool(self.echo)}
        return super().options() | ({} if self.logprobs is None else scores)


def several(name: str, value: object, most: int) -> list[Any]:
    """Of a text, a list of token ids, or a list of either."""
    texts = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    if len(texts) > most:
        raise ArgumentError(f"{name} lists {len(texts)} texts. Send {most} at most in one request.")
    return texts
