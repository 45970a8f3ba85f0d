"""Writes docs/options.md from the declarations of the options and commands. A test checks that it is current."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmrun.cli.load_flags import LIBRARY_KEYWORDS, LOAD_PARAMETERS, parameter_name
from llmrun.cli.main import commands
from llmrun.config.load_options import OPTIONS, option_names_in
from llmrun.config.option import Group

PATH = Path(__file__).resolve().parent.parent / "docs" / "options.md"

_INTRODUCTION = """\
# Options

<!-- Written by `.venv/bin/python scripts/reference.py`. Change the options' help texts, not this file. -->

Use this page to look up a flag of any command, its environment variable, or its name in Python and in a preset.
For example, each of these gives a model a context of 4,096 tokens:

| As | Write |
|---|---|
| A flag | `llmrun chat smollm2:360m -c 4096` |
| A variable | `LLMRUN_CTX_SIZE=4096 llmrun chat smollm2:360m` |
| A Python keyword | `llmrun.load("smollm2:360m", context=4096)` |
| A key of [a preset](models.md) | `load.context = 4096` |

A flag wins over its variable, and a variable over a preset. A switch's variable is `1` or `0`. Flags that llama-server
has too keep its spelling and meaning. [Its other flags](llama-server.md#run-a-model-cards-command-line) are taken or
explained. The settings of a single request are in [Sampling](sampling.md).

## Load options

`chat`, `serve` and `plan` share these. The Python name is a keyword of `llmrun.load`, `llmrun.plan` and `llmrun.Pool`,
and a key in a preset's `load` table."""

_LOAD_HEADER = ("Option", "Variable", "Python", "Meaning")
_COMMAND_HEADER = ("Option", "Variable", "Meaning")


def reference() -> str:
    """Returns the page's text."""
    by_name = commands().commands
    sections = [_INTRODUCTION, *_load_sections(by_name["chat"])]
    for name, command in by_name.items():
        sections += _command_sections(name, command)
        for inner_name, inner in getattr(command, "commands", {}).items():
            sections += _command_sections(f"{name} {inner_name}", inner)
    return "\n\n".join(sections) + "\n"


def _load_sections(command: Any) -> Iterator[str]:
    """Yields a heading and a table for each group of load options, given any click command that takes them."""
    parameters = {each.name: each for each in command.params}
    for group in Group:
        yield f"### {group.value}"
        yield _table(_LOAD_HEADER, (row for name in option_names_in(group) for row in _option_rows(name, parameters)))
    yield "### Model names and the log"
    yield "A preset can't set these."
    rows = [_load_row(parameters[name], keyword=name) for name in LIBRARY_KEYWORDS]
    yield _table(_LOAD_HEADER, [*rows, _load_row(parameters["verbose"], keyword=None)])


def _option_rows(name: str, parameters: Mapping[str, Any]) -> list[list[str]]:
    return [_load_row(parameters[parameter_name(name, flag)], keyword=name) for flag in OPTIONS[name].flags]


def _load_row(parameter: Any, keyword: str | None) -> list[str]:
    return [_code(_usage(parameter)), _code(parameter.envvar), _code(keyword), _meaning(parameter)]


def _command_sections(name: str, command: Any) -> list[str]:
    summary = command.help
    parameters = command.params
    if LOAD_PARAMETERS.keys() <= {each.name for each in parameters}:
        summary += " It takes [the load options](#load-options)."
        parameters = [each for each in parameters if each.name not in LOAD_PARAMETERS]
    rows = ([_code(_usage(each)), _code(each.envvar), _meaning(each)] for each in parameters)
    return [f"## llmrun {name}", summary, _table(_COMMAND_HEADER, rows)]


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    spellings = ", ".join(parameter.opts)
    if parameter.is_flag:
        return spellings
    return f"{spellings} {parameter.metavar or 'N'}"


def _meaning(parameter: Any) -> str:
    default = f"By default {parameter.default}." if parameter.default else ""
    return f"{parameter.help or ''} {default}".strip()


def _code(text: str | None) -> str:
    return f"`{text}`" if text else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|---" * len(header) + "|"
    return "\n".join([_row(header), rule, *map(_row, rows)])


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(each.replace("|", r"\|") for each in cells) + " |"


if __name__ == "__main__":
    PATH.write_text(reference(), encoding="utf-8")
