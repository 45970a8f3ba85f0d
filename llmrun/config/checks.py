"""Checks single arguments.

Each check takes the argument's name and its value. It returns the value as a plain, immutable type, or raises an
ArgumentError that names the argument.
"""

import math
import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from llmrun.errors import ArgumentError, did_you_mean

INT32_MAX = 2**31 - 1

_BRIEF_CHARACTERS = 120


def integer(name: str, value: object, low: int, high: int = INT32_MAX) -> int:
    too_large = False
    if isinstance(value, numbers.Integral):
        if not isinstance(value, bool) and low <= int(value) <= high:
            return int(value)
        too_large = int(value) > high
    # The default upper bound is only C's, so it is mentioned only to someone who has passed it.
    bounds = f"from {low} to {high}" if high < INT32_MAX or too_large else f"of {low} or more"
    raise ArgumentError(f"{name} must be a whole number {bounds}, not {brief(value)}.")


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= as_float(value) <= high:
        raise ArgumentError(f"{name} must be a number from {low:g} to {high:g}, not {brief(value)}.")
    return float(value)


def as_float(value: numbers.Real) -> float:
    """Returns the value as a float, or infinity for an integer too large to be one."""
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
    """Returns a text that can be passed to C whole: it is not empty, and holds no NUL."""
    checked = text(name, value)
    if not checked or "\0" in checked:
        raise ArgumentError(f"{name} can't be empty or hold a NUL character, but is {brief(value)}.")
    return checked


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; not {brief(value)}.")
    return text(name, value)


def items(name: str, value: object) -> tuple[Any, ...]:
    """Returns a copy of an ordered collection. Strings, mappings and sets are refused."""
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        raise ArgumentError(f"{name} must be a list, not {brief(value)}.")
    return tuple(value)


def texts(name: str, value: object) -> tuple[str, ...]:
    """Returns the strings in a list, or a lone string as a tuple of one."""
    given = (value,) if isinstance(value, str) else items(name, value)
    return tuple(text(name, item) for item in given)


def file(name: str, value: object) -> Path:
    """Returns the absolute path of a file that exists, with `~` expanded."""
    if isinstance(value, str | os.PathLike):
        # Unlike pathlib's, these two don't raise for an unknown user or a name that is too long.
        path = os.path.expanduser(value)  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113
            return Path(path).absolute()
    raise ArgumentError(f"{name} must be the path of a file, and there is none at {value}.")


def files(name: str, value: object) -> tuple[Path, ...]:
    """Returns the absolute paths of a list of files, or of a lone file as a tuple of one."""
    given = (value,) if isinstance(value, str | os.PathLike) else items(name, value)
    return tuple(file(name, path) for path in given)


def pairs(name: str, value: object) -> tuple[tuple[Any, Any], ...]:
    """Returns a copy of a mapping, or of a list of pairs, as pairs in the same order."""
    entries = tuple(value.items()) if isinstance(value, Mapping) else value
    if isinstance(entries, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in entries):
        return tuple((key, item) for key, item in entries)
    raise ArgumentError(f"{name} must be a mapping or a list of pairs, not {brief(value)}.")


def known_names(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raises ArgumentError for the first unknown name, with the nearest known one and the whole list."""
    for name in given:
        if name not in known:
            raise ArgumentError(
                f"{brief(name)} is not a {kind}.{did_you_mean(name, known)} There are: {', '.join(known)}."
            )


def brief(value: object) -> str:
    """Returns a value's repr, cut to a length that suits an error message."""
    if type(value) in (str, bytes, list, tuple):  # cut first, since the repr of a huge value is slow
        value = value[:_BRIEF_CHARACTERS]  # type: ignore[index]
    shown = repr(value)
    if len(shown) <= _BRIEF_CHARACTERS:
        return shown
    return shown[: _BRIEF_CHARACTERS - len("...")] + "..."
