"""How a reply is drawn and when it ends: the keywords of `chat`, `stream` and `complete`, as a checked value."""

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


def _strings(name: str, value: object) -> tuple[str, ...]:
    strings = checks.texts(name, value[: MAX_STRINGS + 1] if isinstance(value, list) else value)
    if len(strings) > MAX_STRINGS or not all(0 < len(each) <= MAX_STRING_LENGTH for each in strings):
        raise ArgumentError(f"{name} takes up to {MAX_STRINGS} strings, each of 1 to {MAX_STRING_LENGTH} characters.")
    return strings


def _biases(name: str, value: object) -> tuple[tuple[int, float], ...]:
    """Token ids may be digits, as JSON's keys are. False and minus infinity ban a token."""
    if isinstance(value, Sized) and len(value) > MAX_BIASES:
        raise ArgumentError(f"{name} has {len(value):,} entries. Give {MAX_BIASES:,} at most.")
    return tuple(
        (
            checks.integer(f"A token id in {name}", int(token) if _is_digits(token) else token, 0),
            -math.inf if bias is False or bias == -math.inf else checks.number(f"{name}[{token}]", bias, -1e6, 1e6),
        )
        for token, bias in checks.pairs(name, value)
    )


def _is_digits(value: object) -> bool:
    return isinstance(value, str) and value.isdecimal() and len(value) < 20


def _option(default: Any, check: Callable[..., Any], **bounds: float) -> Any:
    return field(default=default, metadata={"check": partial(check, **bounds)})


@dataclass(frozen=True)
class SamplingParams:
    """The defaults, and the order in which the settings apply, are llama-server's."""

    max_tokens: int | None = _option(None, checks.integer, low=0, high=2**63)
    stop: tuple[str, ...] = _option((), _strings)
    ignore_eos: bool = _option(False, checks.flag)
    n: int = _option(1, checks.integer, low=1, high=MAX_CHOICES)
    seed: int | None = _option(None, checks.integer, low=-(2**63), high=2**64 - 1)
    cache_prompt: bool = _option(True, checks.flag)
    logprobs: bool = _option(False, checks.flag)
    top_logprobs: int = _option(0, checks.integer, low=0, high=MAX_TOP_LOGPROBS)
    prompt_logprobs: bool = _option(False, checks.flag)

    logit_bias: tuple[tuple[int, float], ...] = _option((), _biases)
    repetition_penalty: float = _option(1.0, checks.number, low=0.001, high=1000)
    repeat_penalty: float = _option(1.0, checks.number, low=0.001, high=1000)
    repeat_last_n: int = _option(64, checks.integer, low=-1)
    frequency_penalty: float = _option(0.0, checks.number, low=-1000, high=1000)
    presence_penalty: float = _option(0.0, checks.number, low=-1000, high=1000)
    dry_multiplier: float = _option(0.0, checks.number, low=0, high=1000)
    dry_base: float = _option(1.75, checks.number, low=1, high=1000)
    dry_allowed_length: int = _option(2, checks.integer, low=1)
    dry_penalty_last_n: int = _option(64, checks.integer, low=-1)
    dry_sequence_breakers: tuple[str, ...] = _option(("\n", ":", '"', "*"), _strings)
    top_k: int = _option(40, checks.integer, low=-1)  # 0 and -1 are off
    top_p: float = _option(0.95, checks.number, low=0, high=1)
    min_p: float = _option(0.05, checks.number, low=0, high=1)
    temperature: float = _option(0.8, checks.number, low=0, high=1000)

    def updated(self, settings: Mapping[str, object]) -> Self:
        """A copy with the settings checked and applied. None leaves a setting as it is."""
        checks.known_names("sampling option", settings, SETTINGS)
        return replace(
            self, **{name: SETTINGS[name](name, value) for name, value in settings.items() if value is not None}
        )


SETTINGS: dict[str, Callable[[str, object], Any]] = {
    each.name: each.metadata["check"] for each in fields(SamplingParams)
}
# The others change the shape of a reply, which is for each request to ask for.
DEFAULTABLE = [name for name in SETTINGS if name != "n" and "logprobs" not in name]
