"""Gives `chat`, `serve` and `plan` a flag for each load option, and turns the flags into keywords of `llmrun.load`.

No load option is named here: the flags come from the declarations in `llmrun.config`.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from llmrun.cli.output import show_log
from llmrun.cli.parameters import ModelsDir, Presets, Verbose, keyword_parameter, value_flag, with_flags
from llmrun.config.load_options import OPTIONS, option_names_in
from llmrun.config.option import Flag, Group

# The keywords of `llmrun.load` that say where a model's name is looked up, and not how the model is loaded.
LIBRARY_KEYWORDS = {"presets": Presets, "models_dir": ModelsDir}

_OPTION_NAMES = [name for group in Group for name in option_names_in(group)]


def load_keywords(verbose: bool = False, **values: Any) -> dict[str, Any]:
    """Starts the log, and returns the keywords of `llmrun.load` for what typer has read.

    An option whose flags were left out is None, so that a preset's value applies.
    """
    show_log(verbose)
    keywords = {name: _value_of(name, values) for name in _OPTION_NAMES}
    return keywords | {name: values.get(name) for name in LIBRARY_KEYWORDS}


def parameter_name(option_name: str, flag: Flag) -> str:
    """Returns the name under which a command receives one of an option's flags."""
    return flag.dest or option_name


def _value_of(option_name: str, values: Mapping[str, Any]) -> object:
    """Returns the value of an option's flags, or None if none was given."""
    given = []
    for flag in OPTIONS[option_name].flags:
        value = values.get(parameter_name(option_name, flag))
        is_left_out = value is None or value is False  # 0 is a value
        if not is_left_out:
            given.append(flag.parse(value) if flag.parse else value)
    return OPTIONS[option_name].combine(given) if given else None


def _typer_option(flag: Flag, group: str | None = None) -> Any:
    if flag.type is bool:
        return typer.Option(*flag.names, help=flag.help, rich_help_panel=group)
    return value_flag(*flag.names, metavar=flag.metavar, help=flag.help, group=group)


def _flag_parameter(name: str, flag: Flag, group: Group) -> inspect.Parameter:
    option = _typer_option(flag, group.value)
    if flag.type is bool:
        return keyword_parameter(name, Annotated[bool, option], default=False)
    value_type = list[str] if flag.type is list else flag.type
    return keyword_parameter(name, Annotated[value_type | None, option])


def _load_parameters() -> Iterator[inspect.Parameter]:
    for option_name in _OPTION_NAMES:
        for flag in OPTIONS[option_name].flags:
            yield _flag_parameter(parameter_name(option_name, flag), flag, OPTIONS[option_name].group)
    for name, annotation in LIBRARY_KEYWORDS.items():
        yield keyword_parameter(name, annotation)
    yield keyword_parameter("verbose", Verbose, default=False)


# In the order of `--help`.
LOAD_PARAMETERS = {each.name: each for each in _load_parameters()}

# Adds the load flags to a typer command, whose `keywords` gets the result of `load_keywords`.
with_load_flags = with_flags("keywords", LOAD_PARAMETERS, load_keywords)

# For the commands that take `--rpc` without loading a model.
Rpc = Annotated[list[str] | None, _typer_option(OPTIONS["rpc"].flags[0])]
