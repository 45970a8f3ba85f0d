"""Reads the `options` and the `keep_alive` that every request of Ollama's that runs a model may have."""

import re
from collections.abc import Mapping

from llmrun import ArgumentError
from llmrun.config.checks import INT32_MAX, brief, integer
from llmrun.config.sampling_params import SETTINGS
from llmrun.server.http import Json
from llmrun.server.ignored_fields import note_ignored
from llmrun.server.request_fields import Unsupported, supported_fields, without_form_artifacts

# Ollama has neither. They are taken among the options too, since most of its clients let a user add nothing else.
TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_budget")

# Other servers' samplers count as unknown here, as they do in Ollama.
_UNSUPPORTED: Unsupported = {"mirostat": (0,), "tfs_z": (1,), "n": (1,), "prompt_logprobs": (False,)}
_DURATION_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)(ns|us|\u00b5s|\u03bcs|ms|s|m|h)")
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_MAX_DURATION_LENGTH = 100


def keywords_of(options: Mapping[str, object] | None, context: int) -> Json:
    """Returns the Python API's keywords for a request's options, for a model with that context.

    Ollama's load options, such as `num_thread`, count as unknown, since all of a model's clients share one load.
    """
    known = [*SETTINGS, *TEMPLATE_FIELDS, "num_predict", "num_ctx"]
    keywords = without_form_artifacts(supported_fields(options, known, unsupported=_UNSUPPORTED, where="options"))
    if integer("options.num_ctx", keywords.pop("num_ctx", 0), -1) > context:
        note_ignored("num_ctx", "options")
    if "num_predict" in keywords:
        most_tokens = integer("options.num_predict", keywords.pop("num_predict"), -INT32_MAX, 2**63)
        keywords["max_tokens"] = INT32_MAX if most_tokens < 0 else most_tokens
    return keywords


def duration_s(text: str) -> float:
    """Parses one of Go's durations, such as 1h30m, or a number of seconds."""
    unsigned = text[1:] if text.startswith(("-", "+")) else text
    if unsigned[-1:].isdigit():
        unsigned += "s"
    if not 0 < len(unsigned) <= _MAX_DURATION_LENGTH or _DURATION_PART.sub("", unsigned):
        raise ArgumentError(f"keep_alive must be seconds or a duration such as 10m, not {brief(text)}.")
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _DURATION_PART.findall(unsigned))
    return -seconds if text.startswith("-") else seconds
