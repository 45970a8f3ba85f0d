"""Gives `chat` and `serve` flags for the sampling settings that model cards name, and `--set` for all the others."""

from typing import Annotated, Any

from llmrun.cli.parameters import keyword_parameter, value_flag, with_flags
from llmrun.config.flag_parsers import setting_value
from llmrun.config.sampling_params import checked_defaults

GROUP = "Sampling"

_NO_LIMIT = (-1, -2)  # llama-server's spellings: none, and until the context is full


def _flag(kind: type, *names: str, help: str) -> object:
    return Annotated[kind | None, value_flag(*names, help=help, group=GROUP)]


_FLAGS = {
    "temperature": _flag(float, "--temperature", "--temp", help="0 takes the likeliest token."),
    "top_k": _flag(int, "--top-k", help="Keep the N likeliest tokens; 0 is all."),
    "top_p": _flag(float, "--top-p", help="Keep the likeliest, up to this probability."),
    "min_p": _flag(float, "--min-p", help="Keep those with this share of the best's probability."),
    "repeat_penalty": _flag(float, "--repeat-penalty", help="For recent tokens; 1 is off."),
    "presence_penalty": _flag(float, "--presence-penalty", help="0 is off."),
    "frequency_penalty": _flag(float, "--frequency-penalty", help="0 is off."),
    "max_tokens": _flag(int, "-n", "--max-tokens", help="The longest reply."),
    "seed": _flag(int, "--seed", help="Makes replies repeatable."),
    "assignments": Annotated[
        list[str] | None,
        value_flag("--set", metavar="NAME=VALUE", help="Any sampling setting, such as stop=END.", group=GROUP),
    ],
}
SAMPLING_PARAMETERS = {name: keyword_parameter(name, annotation) for name, annotation in _FLAGS.items()}


def _settings(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Returns the settings that were given, once they have passed their checks. A flag wins over `--set`."""
    settings = {}
    for assignment in assignments or ():
        name, _, text = assignment.partition("=")
        name = name.replace("-", "_")
        settings[name] = setting_value(name, text)
    if flags["max_tokens"] in _NO_LIMIT:
        flags["max_tokens"] = None
    settings |= {name: value for name, value in flags.items() if value is not None}
    return {name: settings[name] for name in checked_defaults(settings)}


# Adds the flags to a typer command, whose `settings` gets their values.
with_sampling_flags = with_flags("settings", SAMPLING_PARAMETERS, _settings)
