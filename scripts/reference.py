"""Writes docs/options.md from the command line's own definitions. A test checks that the file is current."""

import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llmrun.cli.load_flags import load_keywords
from llmrun.cli.main import commands

PATH = Path(__file__).resolve().parent.parent / "docs" / "options.md"

_START = """\
# Options

<!-- Written by `.venv/bin/python scripts/reference.py`. Change the options' help texts, not this file. -->

A flag wins over its variable, and a variable over a preset. A switch's variable is `1` or `0`. Flags that llama-server
has too keep its spelling and meaning.

## Load options

`chat`, `serve` and `plan` share these, and `llmrun.load` takes them as keywords.
"""
_KEYWORDS = {"overrides": "tensor_overrides", "cpu_moe": "cpu_experts", "n_cpu_moe": "cpu_experts", "verbose": ""}


def reference() -> str:
    group, shared = commands(), inspect.signature(load_keywords).parameters
    lines = [_START, *_table((each for each in group.commands["chat"].params if each.name in shared), True)]
    for name, command in group.commands.items():
        loads = shared.keys() <= {each.name for each in command.params}
        own = [each for each in command.params if not (loads and each.name in shared)]
        lines += ["", f"## llmrun {name}", "", command.help + " It takes [the load options](#load-options)." * loads]
        lines += ["", *_table(own, False)]
    return "\n".join(lines) + "\n"


def _table(parameters: Iterable[Any], with_keywords: bool) -> Iterator[str]:
    header = ["Option", "Variable", *["Python"] * with_keywords, "Meaning"]
    yield from (_row(header), "|---" * len(header) + "|")
    for each in parameters:
        if each.param_type_name == "argument":
            usage = each.metavar or each.name.upper()
        else:
            usage = ", ".join(each.opts) + ("" if each.is_flag else f" {each.metavar or 'N'}")
        keyword = [_code(_KEYWORDS.get(each.name, each.name))] * with_keywords
        default = f"By default {each.default}." if each.default else ""
        yield _row([_code(usage), _code(each.envvar), *keyword, f"{each.help or ''} {default}".strip()])


def _code(text: str | None) -> str:
    return f"`{text}`" if text else ""


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(each.replace("|", r"\|") for each in cells) + " |"


if __name__ == "__main__":
    PATH.write_text(reference(), encoding="utf-8")
