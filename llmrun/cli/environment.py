"""Options from the environment: `--api-key` from LLMRUN_API_KEY, a worker's `--name` from LLMRUN_WORKER_NAME."""

import functools
import os
from typing import Any

from llmrun.errors import ArgumentError

# These say what one call is to do, not how llmrun is set up.
_NOT_SETTINGS = ("--prompt", "--json", "--all", "--retime", "--timeout", "--address", "--print-unit", "--backend")


def add_variables(group: Any) -> None:
    """To the options of each of a click group's commands."""
    for name, command in group.commands.items():
        prefix = "LLMRUN_WORKER_" if name == "worker" else "LLMRUN_"
        for option in command.params:
            flag = next((each for each in option.opts if each.startswith("--")), None)
            if flag and flag not in _NOT_SETTINGS:
                option.envvar, option.show_envvar = prefix + flag[2:].upper().replace("-", "_"), True
                if option.multiple:
                    option.value_from_envvar = functools.partial(_whole, option.envvar)


def _whole(variable: str, context: Any) -> list[str] | None:
    """click would split a path at its spaces, and take an empty key for none."""
    if (value := os.environ.get(variable)) == "" and variable == "LLMRUN_API_KEY" and not context.resilient_parsing:
        raise ArgumentError(f"{variable} is empty. Give it a key, or unset it.")
    return [value] if value else None
