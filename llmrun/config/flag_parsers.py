"""Turns what was typed after a flag into the value of a keyword. Spellings are llama-server's wherever it has the flag.

A parser only reshapes text. Judging the value is left to the option's check, so that a flag, a keyword and a preset
are refused in the same words.
"""

import json
import re
from collections.abc import Iterable

from llmrun.config import checks
from llmrun.errors import ArgumentError

_SWITCH_SPELLINGS = {
    "1": "on",
    "true": "on",
    "enabled": "on",
    "0": "off",
    "false": "off",
    "disabled": "off",
    "-1": "auto",
}


def split_commas(values: Iterable[str] | None) -> list[str]:
    """Returns the items of a flag that may be repeated, and may also hold several items with commas between."""
    return [item.strip() for value in values or () for item in value.split(",")]


def number_or_text(text: str) -> int | float | str:
    """Returns the number that a text spells, or else the text, for a check to take as a name or to refuse."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return text


def threads(count: int) -> int | None:
    """Returns None for 0 and -1, which leave the choice to llmrun."""
    return None if count in (0, -1) else count


def parallel(count: int) -> int | None:
    """Returns None for -1, which leaves the choice to llmrun."""
    return None if count == -1 else count


def flash_attention(text: str) -> str:
    return _SWITCH_SPELLINGS.get(text, text)


def devices(values: list[str]) -> list[str]:
    """Returns the devices' names. `none` gives an empty list, which is the CPU alone."""
    names = split_commas(values)
    return [] if names == ["none"] else names


def tensor_split(text: str) -> list[int | float | str]:
    return [number_or_text(share) for share in re.split("[,/]", text)]


def gpu_layers(text: str) -> int | float | str | None:
    if text == "auto":
        return None
    if text == "all":
        return -1
    return number_or_text(text)


def layers(values: list[str]) -> list[tuple[str, int | float | str]]:
    pairs = _assignments("--layers", values, example="CPU=10,CUDA0=22")
    return [(device, number_or_text(count)) for device, count in pairs]


def memory(values: list[str]) -> list[tuple[str, str]]:
    return _assignments("--memory", values, example="CUDA0=6G,CPU=500M")


def tensor_overrides(values: list[str]) -> list[tuple[str, str]]:
    return _assignments("-ot", values, example="ffn_up=CPU")


def _assignments(flag: str, values: list[str], example: str) -> list[tuple[str, str]]:
    """Returns the pairs in values of the form `NAME=VALUE,...`."""
    pairs = []
    for value in values:
        for item in re.split(r",(?![^{}]*})", value):  # the comma in a regular expression's {1,2} doesn't separate
            name, _, assigned = item.strip().rpartition("=")
            if not name or not assigned:
                raise ArgumentError(f"{flag} can't read {item!r}. Write it like {example}.")
            pairs.append((name, assigned))
    return pairs


def reasoning(text: str) -> str | None:
    """Returns None for `auto`, which is the same as leaving the flag out."""
    value = _SWITCH_SPELLINGS.get(text, text)
    return None if value == "auto" else value


def chat_template_kwargs(text: str) -> object:
    """Returns what the JSON holds."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(
            f"--chat-template-kwargs needs a JSON object, and got {checks.brief(text)} ({error}). "
            """Write it as '{"key": true}'. cmd.exe and PowerShell before 7.3 drop the inner quotes, """
            r"""so there write "{\"key\": true}" and '{\"key\": true}'."""
        ) from None
