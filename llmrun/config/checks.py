"""Checks of single arguments. Each returns the value in its plain type, or names it in an ArgumentError."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any

from llmrun.errors import ArgumentError, did_you_mean

INT32_MAX = 2**31 - 1


def integer(name: str, value: object, low: int, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        too_large = isinstance(value, numbers.Integral) and int(value) > high
        bounds = f"from {low} to {high}" if high < INT32_MAX or too_large else f"of {low} or more"
        raise ArgumentError(f"{name} must be a whole number {bounds}, not {brief(value)}.")
    return int(value)


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= as_float(value) <= high:
        raise ArgumentError(f"{name} must be a number from {low:g} to {high:g}, not {brief(value)}.")
    return float(value)


def as_float(value: numbers.Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be true or false, not {brief(value)}.")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} must be a string, not {brief(value)}.")
    try:
        return value.encode().decode()  # str() would turn a member of an enum into its name
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate. Decode the text as UTF-8, "
            "and don't cut it inside a character."
        ) from None


def c_text(name: str, value: object) -> str:
    """Text that C can take whole."""
    checked = text(name, value)
    if not checked or "\0" in checked:
        raise ArgumentError(f"{name} can't be empty or hold a NUL character, but is {brief(value)}.")
    return checked


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; not {brief(value)}.")
    return text(name, value)


def items(name: str, value: object) -> tuple[Any, ...]:
    """A copy of an ordered collection."""
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        raise ArgumentError(f"{name} must be a list, not {brief(value)}.")
    return tuple(value)


def texts(name: str, value: object) -> tuple[str, ...]:
    """One string, or a list of them."""
    return tuple(text(name, item) for item in ((value,) if isinstance(value, str) else items(name, value)))


def pairs(name: str, value: object) -> tuple[tuple[Any, Any], ...]:
    """A copy of a mapping, or of a list of pairs, in its order."""
    entries = tuple(value.items()) if isinstance(value, Mapping) else value
    if isinstance(entries, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in entries):
        return tuple((key, item) for key, item in entries)
    raise ArgumentError(f"{name} must be a mapping or a list of pairs, not {brief(value)}.")


def known_names(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ArgumentError(
                f"{brief(name)} is not a {kind}.{did_you_mean(name, known)} There are: {', '.join(known)}."
            )


def brief(value: object) -> str:
    shown = repr(value[:120] if type(value) in (str, bytes, list, tuple) else value)  # type: ignore[index]
    return shown if len(shown) <= 120 else f"{shown[:117]}..."
