"""Defines the typer parameters that several commands share."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from llmrun.cli.completion import model_names


def value_flag(*names: str, metavar: str = "N", help: str, group: str | None = None) -> Any:
    """Returns a typer option that takes a value, and whose help says what happens without one.

    A shell completes the names of models after a flag whose metavar ends in MODEL. `group` is its heading in `--help`.
    """
    completion = model_names if metavar.endswith("MODEL") else None
    return typer.Option(
        *names, metavar=metavar, help=help, show_default=False, autocompletion=completion, rich_help_panel=group
    )


def with_flags(
    name: str, flags: Mapping[str, inspect.Parameter], convert: Callable[..., object]
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Returns a decorator that adds flags to a command, whose parameter `name` gets what `convert` makes of them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            converted = convert(**{flag: values.pop(flag) for flag in flags})
            command(**{name: converted}, **values)

        # typer reads a command's flags from its signature and annotations.
        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        parameters = [*own, *flags.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def keyword_parameter(name: str, annotation: object, default: object = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


ModelName = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="A path, OWNER/REPO[:QUANT], or a name from `llmrun ls --all`.",
        show_default=False,
        autocompletion=model_names,
    ),
]
Presets = Annotated[str | None, value_flag("--presets", metavar="FILE", help="Presets, in place of the usual file.")]
ModelsDir = Annotated[
    list[str] | None, value_flag("--models-dir", metavar="FOLDER", help="Know the GGUFs here by name.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Verbose = Annotated[bool, typer.Option("-v", "--verbose", help="Show llama.cpp's log.")]
