"""Assembles the `llmrun` command from its subcommands, and turns errors into exit statuses."""

import io
import signal
import sys
from typing import Annotated, Any

import typer

from llmrun.cli.commands import (
    chat,
    devices,
    doctor,
    models,
    pairing,
    plan,
    running_server,
    serve,
    setup,
    status,
    worker,
    worker_controls,
)
from llmrun.cli.completion import colons_kept
from llmrun.cli.environment import add_variables
from llmrun.cli.model_command import ModelCommand
from llmrun.cli.output import say
from llmrun.errors import ArgumentError, Error

app = typer.Typer(
    help="Run a GGUF model on the devices you have, in this machine and in others.",
    no_args_is_help=True,
    rich_markup_mode=None,  # rich's help takes longer to import than all the rest
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (chat.chat, serve.serve, plan.plan):
    app.command(cls=ModelCommand)(command)
for command in (
    status.status,
    running_server.ps,
    running_server.unload,
    models.pull,
    models.ls,
    models.rm,
    status.clean,
    devices.devices,
    pairing.pair,
    pairing.unpair,
    setup.setup,
    doctor.doctor,
):
    app.command()(command)

_worker_app = typer.Typer(subcommand_metavar="[COMMAND]")
_worker_app.callback(invoke_without_command=True)(worker.worker)
for command in (worker_controls.pause, worker_controls.resume, worker_controls.limit):
    _worker_app.command()(command)
app.add_typer(_worker_app, name="worker")


def _show_version(given: bool) -> None:
    if given:
        from importlib.metadata import version

        from llmrun.toolchain.source import VERSION

        print(f"llmrun {version('llmrun')} (llama-cpp-python {VERSION})")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def commands() -> Any:
    """Returns the command line as a click group, with each option's environment variable attached."""
    group = typer.main.get_command(app)
    add_variables(group)
    return group


def main() -> None:
    """Runs the command line. The exit status is 2 for a wrong call, and 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A reply may hold characters that the locale lacks, and Windows' code pages lack most.
        sys.stdout.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="replace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that a conversion deletes its files
    try:
        with colons_kept():
            commands()(prog_name="llmrun")
    except Error as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, ArgumentError) else 1)
