"""Computes the fields that the replies of several dialects have in common."""

import datetime
import math

from llmrun import ArgumentError, Model, Reply
from llmrun.config.checks import integer
from llmrun.server.http import Json

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def reply_model_name(model: Model, requested: str | None) -> str:
    """Returns the alias that the request used, or else the model's own name."""
    return requested if requested and requested in model.aliases else model.name


def timestamp(seconds: float) -> str:
    """Returns a Unix time in the form of RFC 3339, in UTC."""
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")


def timings_of(reply: Reply) -> Json:
    """Returns llama-server's `timings` object."""
    usage = reply.usage
    timings = reply.timings
    computed_tokens = usage.prompt_tokens - usage.cached_tokens
    return {
        "cache_n": usage.cached_tokens,
        "draft_n": timings.draft_tokens,
        "draft_n_accepted": timings.draft_tokens_accepted,
        **_phase_timings("prompt", computed_tokens, timings.prefill_s, timings.prefill_tokens_per_s),
        **_phase_timings("predicted", usage.completion_tokens, timings.decode_s, timings.decode_tokens_per_s),
    }


def with_dimensions(vectors: list[list[float]], dimensions: int | None) -> list[list[float]]:
    """Returns the embeddings cut to their first `dimensions` values, and normalised again. None leaves them whole."""
    if dimensions is None or not vectors:
        return vectors
    if integer("dimensions", dimensions, 1) > len(vectors[0]):
        raise ArgumentError(f"dimensions is {dimensions}, but this model's vectors have {len(vectors[0])}. Lower it.")
    return [_normalised(each[:dimensions]) for each in vectors]


def _phase_timings(phase: str, tokens: int, seconds: float, tokens_per_s: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": 1000 / tokens_per_s if tokens_per_s else 0.0,
        f"{phase}_per_second": tokens_per_s,
    }


def _normalised(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]
