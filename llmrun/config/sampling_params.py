"""Declares the sampling settings, which say how a reply's tokens are drawn and when it ends.

A field's name is its keyword in Python, its field in an HTTP request, its key in a preset's `sampling` table, and its
name in `chat`'s `--set` and `/set`.
"""

import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

from llmrun.config import checks
from llmrun.errors import ArgumentError

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 100
MAX_STRINGS = 256
MAX_STRING_LENGTH = 4096
MAX_BIASES = 2**18  # the largest vocabularies

_MAX_BIAS = 1e6
_MAX_TOKEN_ID_DIGITS = 19  # int() refuses thousands of digits with an error of its own


def _strings(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, list):
        value = value[: MAX_STRINGS + 1]  # enough to refuse a huge list without reading it all
    strings = checks.texts(name, value)
    if len(strings) > MAX_STRINGS or not all(0 < len(each) <= MAX_STRING_LENGTH for each in strings):
        raise ArgumentError(f"{name} takes up to {MAX_STRINGS} strings, each of 1 to {MAX_STRING_LENGTH} characters.")
    return strings


def _biases(name: str, value: object) -> tuple[tuple[int, float], ...]:
    """Returns pairs of a token id and its bias."""
    if isinstance(value, Sized) and len(value) > MAX_BIASES:
        raise ArgumentError(f"{name} has {len(value):,} entries. Give {MAX_BIASES:,} at most.")
    return tuple((_token_id(name, token), _bias(f"{name}[{token}]", bias)) for token, bias in checks.pairs(name, value))


def _token_id(name: str, value: object) -> int:
    """Returns a token id, which may be given as digits, since JSON's keys are strings."""
    if isinstance(value, str) and value.isdecimal() and len(value) <= _MAX_TOKEN_ID_DIGITS:
        value = int(value)
    return checks.integer(f"A token id in {name}", value, 0)


def _bias(name: str, value: object) -> float:
    """Returns a bias. False and minus infinity both ban the token."""
    if value is False or value == -math.inf:
        return -math.inf
    return checks.number(name, value, -_MAX_BIAS, _MAX_BIAS)


def _setting(default: Any, check: Callable[..., Any], *, per_request: bool = False, **bounds: float) -> Any:
    """Returns the field that declares a setting. The server's OpenAPI schema reads the check and its bounds too.

    A `per_request` setting changes the shape of a reply, so neither a preset nor `chat` may make it a default.
    """
    return field(default=default, metadata={"check": partial(check, **bounds), "per_request": per_request})


@dataclass(frozen=True)
class SamplingParams:
    """The sampling settings of one request. The constructor checks nothing, so apply a user's values with `updated`.

    The defaults are llama-server's. So is the order in which the settings apply, from `logit_bias` to `temperature`.
    """

    max_tokens: int | None = _setting(None, checks.integer, low=0, high=2**63)
    stop: tuple[str, ...] = _setting((), _strings)
    ignore_eos: bool = _setting(False, checks.flag)
    n: int = _setting(1, checks.integer, low=1, high=MAX_CHOICES, per_request=True)
    seed: int | None = _setting(None, checks.integer, low=-(2**63), high=2**64 - 1)
    cache_prompt: bool = _setting(True, checks.flag)
    logprobs: bool = _setting(False, checks.flag, per_request=True)
    top_logprobs: int = _setting(0, checks.integer, low=0, high=MAX_TOP_LOGPROBS, per_request=True)
    prompt_logprobs: bool = _setting(False, checks.flag, per_request=True)

    logit_bias: tuple[tuple[int, float], ...] = _setting((), _biases)
    repetition_penalty: float = _setting(1.0, checks.number, low=0.001, high=1000)
    repeat_penalty: float = _setting(1.0, checks.number, low=0.001, high=1000)
    repeat_last_n: int = _setting(64, checks.integer, low=-1)  # -1 is all
    frequency_penalty: float = _setting(0.0, checks.number, low=-1000, high=1000)
    presence_penalty: float = _setting(0.0, checks.number, low=-1000, high=1000)
    dry_multiplier: float = _setting(0.0, checks.number, low=0, high=1000)
    dry_base: float = _setting(1.75, checks.number, low=1, high=1000)
    dry_allowed_length: int = _setting(2, checks.integer, low=1)
    dry_penalty_last_n: int = _setting(64, checks.integer, low=-1)  # -1 is all
    dry_sequence_breakers: tuple[str, ...] = _setting(("\n", ":", '"', "*"), _strings)
    top_n_sigma: float = _setting(-1.0, checks.number, low=-1000, high=1000)  # 0 and less are off
    top_k: int = _setting(40, checks.integer, low=-1)  # 0 and -1 are off
    typical_p: float = _setting(1.0, checks.number, low=0, high=1)
    top_p: float = _setting(0.95, checks.number, low=0, high=1)
    min_p: float = _setting(0.05, checks.number, low=0, high=1)
    xtc_probability: float = _setting(0.0, checks.number, low=0, high=1)
    xtc_threshold: float = _setting(0.1, checks.number, low=0, high=1)  # above 0.5 is off
    temperature: float = _setting(0.8, checks.number, low=0, high=1000)

    def updated(self, settings: Mapping[str, object]) -> Self:
        """Returns a copy with the settings checked and applied. None leaves a setting as it is."""
        checks.known_names("sampling option", settings, SETTINGS)
        checked = {name: SETTINGS[name](name, value) for name, value in settings.items() if value is not None}
        return replace(self, **checked)


# Each setting's check, by name.
SETTINGS: dict[str, Callable[[str, object], Any]] = {
    each.name: each.metadata["check"] for each in fields(SamplingParams)
}
# The settings that a preset or `chat` may give a default.
DEFAULTABLE = [each.name for each in fields(SamplingParams) if not each.metadata["per_request"]]
# The settings whose value is a string or a list of them.
STRING_SETTINGS = [each.name for each in fields(SamplingParams) if each.metadata["check"].func is _strings]


def checked_defaults(settings: Mapping[str, object]) -> dict[str, object]:
    """Returns the checked values of settings that are to be defaults, less those that are None."""
    given = dict(checks.pairs("sampling", settings))
    checks.known_names("sampling option with a default", given, DEFAULTABLE)
    return {name: SETTINGS[name](name, value) for name, value in given.items() if value is not None}
