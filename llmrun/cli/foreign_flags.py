"""Rewrites a command line that was written for llama-server into llmrun's own flags, by `foreign_flags.toml`.

It runs before click, which would read `-cb` as `-c b`, and `-hf` as a call for help.
"""

import collections
import functools
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from llmrun.errors import ArgumentError

Arities = Mapping[str, int]
"""The number of values that follows each of a command's flags, by spelling."""

MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo")
FILE_FLAGS = ("-hff", "--hf-file")

_FORMER_SWITCHES = ("-fa", "--flash-attn", "-co", "--color")  # which had no value when many cards were written


@functools.cache
def rules() -> dict[str, dict[str, Any]]:
    """Returns each flag's rule, by spelling."""
    content = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {flag: rule for rule in content["rule"] for flag in rule["flags"].split()}


class CommandFlags(NamedTuple):
    """Says which flags a command takes."""

    own: Arities
    of_serve: Arities  # among which are those that this command lacks
    drops_those: bool  # so that a server's command line can be planned as it is

    def arity(self, flag: str) -> int | None:
        """Returns None for an argument that is no known flag."""
        if not flag.startswith("-"):
            return None
        if flag in MODEL_FLAGS or flag in FILE_FLAGS:
            return 1
        if flag in self.own or flag in self.of_serve:
            return {**self.of_serve, **self.own}[flag]
        return int(rules()[flag].get("values", 0)) if flag in rules() else None


def translated(arguments: Sequence[str], flags: CommandFlags, note: Callable[[str], None]) -> list[str]:
    """Returns the arguments with only flags that the command takes, or that nobody knows.

    A model that a flag names becomes the first argument. Raises ArgumentError with a line for each refused flag.
    """
    left = collections.deque(arguments)
    models: list[str] = []
    files: list[str] = []
    kept: list[str] = []
    refusals = []
    while left and left[0] != "--":
        argument = left.popleft()
        flag, has_value, attached = argument.partition("=")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")  # as llama.cpp does
        arity = flags.arity(flag)
        if arity is None:
            kept.append(argument)
            continue
        if flag in _FORMER_SWITCHES and not has_value and _is_flag_next(left):
            left.appendleft("on")
        values = [attached] if has_value else [left.popleft() for _ in range(min(arity, len(left)))]
        if flag in flags.own:
            kept += [f"{flag}={attached}"] if has_value else [flag, *values]
        elif flag in flags.of_serve:
            if not flags.drops_those:
                refusals.append(f"{flag} is for `llmrun serve`. To talk to a server, give --server URL.")
        elif len(values) != arity and "refused" not in rules().get(flag, ()):
            refusals.append(f"{flag} needs a value." if arity else f"{flag} takes no value.")
        elif flag in MODEL_FLAGS:
            models += values
        elif flag in FILE_FLAGS:
            files += values
        else:
            try:
                kept += translated(_replacement(flag, values, note), flags, note)
            except ArgumentError as error:
                refusals.append(str(error))
    if refusals:
        raise ArgumentError("\n".join(refusals))
    return [*_with_file(models, files), *kept, *left]


def _is_flag_next(left: Sequence[str]) -> bool:
    return not left or (left[0].startswith("-") and left[0] != "-1")


def _replacement(flag: str, values: Sequence[str], note: Callable[[str], None]) -> list[str]:
    rule = rules()[flag]
    value = values[0] if values else ""
    replacement = rule.get("when", {}).get(value, rule.get("becomes"))
    if replacement is not None:
        return [each.format(value, name=flag.removeprefix("--")) for each in replacement]
    if "refused" in rule:
        shown = f" {value}" if "when" in rule else ""  # any other value may be a secret
        raise ArgumentError(f"llmrun doesn't take llama-server's {flag}{shown}. {rule['refused']}")
    note(f"{flag} is ignored: {rule['ignored']}")
    return []


def _with_file(models: list[str], files: Sequence[str]) -> list[str]:
    """Names the file of --hf-file as its repository's tag, which may be any whole words of a file's name."""
    if not files:
        return models
    if len(models) != 1:
        raise ArgumentError("--hf-file names a file of one repository. Give that with -hf OWNER/REPO.")
    return [f"{models[0].partition(':')[0]}:{PurePosixPath(files[-1]).name.removesuffix('.gguf')}"]
