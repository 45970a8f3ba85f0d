"""The `llmrun` command."""

import io
import sys
from typing import Annotated

import typer

from llmrun.cli import chat, devices, models, pairing, plan, running, serve, worker
from llmrun.cli.output import say
from llmrun.errors import ArgumentError, Error

app = typer.Typer(
    help="Run a GGUF model on the devices you have, in this machine and in others.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich's help takes longer to import than all the rest
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    *(chat.chat, serve.serve, plan.plan, running.ps, running.unload),
    *(models.pull, models.ls, models.rm, devices.devices, worker.worker, pairing.pair, pairing.unpair),
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"llmrun {version('llmrun')} (llama-cpp-python {version('llama-cpp-python')})")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the locale lacks
    try:
        app(prog_name="llmrun")
    except Error as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, ArgumentError) else 1)
