"""Gives flags their environment variables, named after the first long spelling.

`--api-key` has LLMRUN_API_KEY. A worker's flags have a prefix of their own, as in LLMRUN_WORKER_NAME, since its
`--memory` and `--threads` don't mean what a load's do.
"""

import functools
import os
from typing import Any

from llmrun.cli.sampling_flags import SAMPLING_PARAMETERS
from llmrun.errors import ArgumentError

# These say what one call is to do, not how llmrun is set up.
_NOT_SETTINGS = (
    "--prompt",
    "--image",
    "--json",
    "--all",
    "--retime",
    "--timeout",
    "--address",
    "--print-unit",
    "--backend",
    "--build",
    "--continue",
    "--for",
)
# Someone who exports these for their own chats doesn't mean them for all the clients of a server.
_FOR_CHAT_ALONE = ("system", *SAMPLING_PARAMETERS)


def add_variables(group: Any) -> None:
    """Attaches a variable to the options of each of a click group's commands."""
    for name, command in group.commands.items():
        prefix = "LLMRUN_WORKER_" if name == "worker" else "LLMRUN_"
        subcommands = getattr(command, "commands", {}).values()
        for option in (option for each in (command, *subcommands) for option in each.params):
            flag = next((each for each in option.opts if each.startswith("--")), None)
            if flag and flag not in _NOT_SETTINGS and (name == "chat" or option.name not in _FOR_CHAT_ALONE):
                option.envvar = prefix + flag.removeprefix("--").upper().replace("-", "_")
                option.show_envvar = True
                if option.multiple:
                    option.value_from_envvar = functools.partial(_read_unsplit, option.envvar)


def _read_unsplit(variable: str, context: Any) -> list[str] | None:
    """Returns the variable of a repeatable flag as one value, where click would split a path at its spaces."""
    value = os.environ.get(variable)
    is_completing = context.resilient_parsing
    # click would take an empty key for none, and so start a server that anyone can use.
    if variable == "LLMRUN_API_KEY" and value == "" and not is_completing:
        raise ArgumentError(f"{variable} is empty. Give it a key, or unset it.")
    return [value] if value else None
