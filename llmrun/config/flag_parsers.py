"""Turns what was typed after a flag into the value of a keyword. Spellings are llama-server's wherever it has the flag.

A parser only reshapes text. Judging the value is left to the option's check, so that a flag, a keyword and a preset
are refused in the same words.
"""

import json
import re
from collections.abc import Callable, Iterable

from llmrun.config import checks
from llmrun.config.sampling_params import STRING_SETTINGS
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


def load_mode(modes: list[str]) -> str:
    """Returns the one mode that --load-mode, --no-mmap and --mlock ask for together."""
    if set(modes) == {"none", "mmap+mlock"}:
        return "mlock"
    if len(set(modes)) > 1:
        raise ArgumentError("--load-mode already says how the file is read. Leave out --no-mmap and --mlock.")
    return modes[0]


def metadata_overrides(values: list[str]) -> list[tuple[str, object]]:
    readers: dict[str, Callable[[str], object]] = {
        "int": int,
        "float": float,
        "bool": {"true": True, "false": False}.__getitem__,
        "str": str,
    }
    overrides = []
    for value in values:
        for item in re.split(r",(?=[^,=]+=\w+:)", value):  # a text may have commas of its own
            key, _, typed = item.partition("=")
            try:
                kind, text = typed.split(":", 1)
                overrides.append((key.strip(), readers[kind](text)))
            except (KeyError, ValueError):
                raise ArgumentError(
                    f"--override-kv can't read {item!r}. Write it like tokenizer.ggml.add_bos_token=bool:false."
                ) from None
    return overrides


def setting_value(name: str, text: str) -> object:
    """Returns the value of a sampling setting that was typed as JSON or bare text, or None for `default`."""
    try:
        value = None if text == "default" else json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_text = name in STRING_SETTINGS and not isinstance(value, str | list | None)
    return text if is_text else value  # `stop=42` means the string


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
