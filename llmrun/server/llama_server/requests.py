"""Translates the bodies of /completion and /infill into the Python API's arguments.

Only llama-server's own names are read. Clients that serve many backends send one penalty under each backend's name, and
it must apply once.
"""

from typing import Any, ClassVar

import pydantic

from llmrun import ArgumentError, Model
from llmrun.config import checks
from llmrun.config.sampling_params import MAX_BIASES, MAX_CHOICES, MAX_TOP_LOGPROBS, SETTINGS
from llmrun.server import openapi
from llmrun.server.http import Body, Items, Json
from llmrun.server.llama_server.samplers import settings_of_unlisted
from llmrun.server.prompts import check_size
from llmrun.server.request_fields import ANY_OBJECT, Unsupported, supported_fields

_OTHERS_SETTINGS = ("max_tokens", "n", "logprobs", "top_logprobs", "prompt_logprobs", "repetition_penalty")
SHARED_SETTINGS = [name for name in SETTINGS if name not in _OTHERS_SETTINGS]  # those that llama-server names as we do

_UNSUPPORTED: Unsupported = {
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "min_keep": (0, 1),
    "grammar_lazy": (False,),
    "lora": ([],),
    "image_data": ([],),
    "n_indent": (0,),  # /infill declares these two
    "t_max_predict_ms": (0, -1),
}
# Any slot finds the cached prefix, and llama-server has no limit on a prompt's time either.
_NO_EFFECT = ("id_slot", "t_max_prompt_ms")
_ANY_SEED = 2**32 - 1  # llama.cpp's -1, as llama-server prints it
_MAX_RESPONSE_FIELDS = 256


class GenerationRequest(Body, extra="allow"):
    """Holds what /completion and /infill share. Of several names for one field, the first wins, as in llama-server."""

    openapi_fields: ClassVar[Json] = openapi.sampling_fields(without=_OTHERS_SETTINGS)

    model: str | None = None
    stream: bool | None = None
    n_predict: int | None = pydantic.Field(None, ge=-1, le=checks.INT32_MAX)
    max_completion_tokens: int | None = pydantic.Field(None, ge=-1, le=checks.INT32_MAX)
    max_tokens: int | None = pydantic.Field(None, ge=-1, le=checks.INT32_MAX)
    n_cmpl: int | None = pydantic.Field(None, ge=1, le=MAX_CHOICES)
    n: int | None = pydantic.Field(None, ge=1, le=MAX_CHOICES)
    n_probs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    post_sampling_probs: bool | None = None
    samplers: str | Items[str] | None = None
    adaptive_target: float | None = None
    grammar: str | None = None
    json_schema: Json | None = None
    return_tokens: bool | None = None
    response_fields: Items[str] | None = pydantic.Field(None, max_length=_MAX_RESPONSE_FIELDS)

    def settings(self, model: Model, samplers: list[str]) -> Json:
        """Returns the sampling settings, with all stages off but the `samplers`. It may block."""
        if self.post_sampling_probs and self.n_probs:
            raise ArgumentError("llmrun gives probabilities only before sampling. Leave out post_sampling_probs.")
        if "adaptive_p" in samplers and self.adaptive_target is not None and self.adaptive_target >= 0:
            raise ArgumentError("llmrun doesn't support adaptive-p. Leave out adaptive_target.")
        settings = supported_fields(self.model_extra, SHARED_SETTINGS, _NO_EFFECT, _UNSUPPORTED)
        if "logit_bias" in settings:
            settings["logit_bias"] = _biases_of(model, settings["logit_bias"])
        if "stop" in settings:
            settings["stop"] = _without_empty(settings["stop"])
        if settings.get("seed") == _ANY_SEED:
            settings["seed"] = -1
        if self.n_probs:
            settings |= {"logprobs": True, "top_logprobs": self.n_probs}
        token_limits = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        limit = next((each for each in token_limits if each is not None), -1)
        settings["max_tokens"] = None if limit == -1 else limit  # -1 leaves it to the model's defaults
        settings["n"] = self.n_cmpl or self.n
        return settings | settings_of_unlisted(samplers)

    def constraint(self) -> Json:
        """Returns the keywords for structured output."""
        schema = self.json_schema
        if schema == {}:  # beside a `grammar`, even an empty one, it is a form's blank field
            schema = ANY_OBJECT if self.grammar is None else None
        return {"schema": schema, "grammar": self.grammar or None}


class CompletionRequest(GenerationRequest):
    """Holds the body of /completion."""

    prompt: Any


class ExtraChunk(Body):
    """Holds a piece of another file, or of a far part of the one that is being edited."""

    text: str
    filename: str = "tmp"
    time: Any = None  # llama.vim's own bookkeeping


class InfillRequest(GenerationRequest):
    """Holds the body of /infill. Its `prompt` is the start of the cursor's line."""

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraChunk] | None = None
    prompt: str | None = None
    n_indent: int | None = pydantic.Field(None, ge=-1, le=checks.INT32_MAX)  # llama.vim sends -1 until it knows
    t_max_predict_ms: float | None = None

    def editor_arguments(self) -> Json:
        """Returns what `stream_infill` takes beyond a completion's arguments."""
        milliseconds = self.t_max_predict_ms or 0
        return {
            "line": self.prompt or "",
            "files": [(each.filename, each.text) for each in self.input_extra or ()],
            "indent": max(0, self.n_indent or 0),
            "seconds": milliseconds / 1000 if milliseconds > 0 else None,
        }


def _without_empty(stop: object) -> object:
    """Returns the stop strings but for empty ones, and None if none is left, so that the model's defaults apply."""
    strings = stop if isinstance(stop, list) else [stop]
    return [each for each in strings if each != ""] or None


def _biases_of(model: Model, logit_bias: object) -> object:
    """Returns pairs of an id and its bias. A text stands for each of its tokens, but an object's digits are an id."""
    if isinstance(logit_bias, list | dict) and len(logit_bias) > MAX_BIASES:
        return logit_bias  # the Python API refuses it unread

    def is_text(token: object) -> bool:
        return isinstance(token, str) and not (isinstance(logit_bias, dict) and token.isdecimal())

    pairs = checks.pairs("logit_bias", logit_bias)
    check_size("logit_bias", [token for token, _ in pairs if is_text(token)])
    biases = []
    for token, bias in pairs:
        tokens = model.tokenize(token, parse_special=False) if is_text(token) else [token]
        biases += [(each, bias) for each in tokens]
    return biases
