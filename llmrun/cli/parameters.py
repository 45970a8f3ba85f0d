"""Defines the typer parameters that several commands share."""

from typing import Annotated, Any

import typer

from llmrun.cli.completion import model_names


def value_flag(*names: str, metavar: str = "N", help: str) -> Any:
    """Returns a typer option that takes a value, and whose help says what happens without one.

    A shell completes the names of models after a flag whose metavar ends in MODEL.
    """
    completion = model_names if metavar.endswith("MODEL") else None
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, autocompletion=completion)


ModelName = Annotated[
    str | None,
    typer.Argument(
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
