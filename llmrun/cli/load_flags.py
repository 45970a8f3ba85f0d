"""Gives `chat`, `serve` and `plan` a flag for each load option, and turns the flags into keywords of `llmrun.load`.

No load option is named here: the flags come from the declarations in `llmrun.config`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer

from llmrun.cli.output import show_log
from llmrun.cli.parameters import ModelsDir, Presets, Verbose, value_flag
from llmrun.config.load_options import OPTIONS, option_names_in
from llmrun.config.option import Flag, Group

# The keywords of `llmrun.load` that say where a model's name is looked up, and not how the model is loaded.
LIBRARY_KEYWORDS = {"presets": Presets, "models_dir": ModelsDir}

_OPTION_NAMES = [name for group in Group for name in option_names_in(group)]


def with_load_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the load flags to a typer command, which gets them as its first argument: the result of `load_keywords`."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        shared = {name: values.pop(name) for name in LOAD_PARAMETERS}
        command(load_keywords(**shared), **values)

    # typer reads a command's flags from its signature and annotations.
    _, *own_parameters = inspect.signature(command).parameters.values()
    parameters = [*own_parameters, *LOAD_PARAMETERS.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def load_keywords(verbose: bool = False, **values: Any) -> dict[str, Any]:
    """Starts the log, and returns the keywords of `llmrun.load` for what typer has read.

    An option whose flags were left out is None, so that a preset's value applies.
    """
    show_log(verbose)
    keywords = {name: _value_of(name, values) for name in _OPTION_NAMES if OPTIONS[name].flags}
    return keywords | {name: values.get(name) for name in LIBRARY_KEYWORDS}


def parameter_name(option_name: str, flag: Flag) -> str:
    """Returns the name under which a command receives one of an option's flags."""
    return flag.dest or option_name


def _value_of(option_name: str, values: Mapping[str, Any]) -> object:
    """Returns the value of the first of an option's flags that was given, or None."""
    for flag in OPTIONS[option_name].flags:
        value = values.get(parameter_name(option_name, flag))
        is_left_out = value is None or value is False  # 0 is a value
        if not is_left_out:
            return flag.parse(value) if flag.parse else value
    return None


def _typer_option(flag: Flag) -> Any:
    if flag.type is bool:
        return typer.Option(*flag.names, help=flag.help)
    return value_flag(*flag.names, metavar=flag.metavar, help=flag.help)


def _parameter(name: str, annotation: object, default: object = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag_parameter(name: str, flag: Flag) -> inspect.Parameter:
    if flag.type is bool:
        return _parameter(name, Annotated[bool, _typer_option(flag)], default=False)
    value_type = list[str] if flag.type is list else flag.type
    return _parameter(name, Annotated[value_type | None, _typer_option(flag)])


def _load_parameters() -> Iterator[inspect.Parameter]:
    for option_name in _OPTION_NAMES:
        for flag in OPTIONS[option_name].flags:
            yield _flag_parameter(parameter_name(option_name, flag), flag)
    for name, annotation in LIBRARY_KEYWORDS.items():
        yield _parameter(name, annotation)
    yield _parameter("verbose", Verbose, default=False)


# In the order of `--help`.
LOAD_PARAMETERS = {each.name: each for each in _load_parameters()}

# For the commands that take `--rpc` without loading a model.
Rpc = Annotated[list[str] | None, _typer_option(OPTIONS["rpc"].flags[0])]
