"""Implements `llmrun worker pause`, `resume` and `limit`, which act on the workers that this user runs here."""

from typing import Annotated, Any

import typer

from llmrun.cli.output import say
from llmrun.cli.parameters import value_flag
from llmrun.config.units import parse_duration, parse_size
from llmrun.errors import Error

Name = Annotated[str | None, value_flag("--name", metavar="NAME", help="One worker; by default all that run here.")]


def pause(
    duration: Annotated[
        str | None, value_flag("--for", metavar="TIME", help="Such as 30m or 1h; by default until `resume`.")
    ] = None,
    name: Name = None,
) -> None:
    """Take this machine back. Its clients finish their replies elsewhere."""
    _ask(name, "pause", seconds=None if duration is None else parse_duration("--for", duration))


def resume(name: Name = None) -> None:
    """End a pause. Clients move back once they are idle."""
    _ask(name, "resume")


def limit(
    size: Annotated[str, typer.Argument(metavar="SIZE", help="Such as 6G, or `none`.", show_default=False)],
    name: Name = None,
) -> None:
    """Change how much memory the worker lends."""
    _ask(name, "limit", limit_bytes=None if size == "none" else parse_size("The limit", size))


def _ask(name: str | None, op: str, **arguments: Any) -> None:
    """Asks each of the workers, even if one of them fails, and says what each holds afterwards."""
    from llmrun.cli.status_view import worker_lines
    from llmrun.cluster.worker.control import ask
    from llmrun.cluster.worker.state import WorkerState

    running = [each for each in WorkerState.all() if each.is_running]
    chosen = [each for each in running if name is None or each.name == name.lower()]
    if running and not chosen:
        raise Error(f"You run no worker named {name} here. There is: {', '.join(each.name for each in running)}.")
    if not chosen:
        raise Error(
            "You run no paired worker on this machine. Run this where `llmrun worker` runs, as the same user. A plain "
            "worker can only be stopped."
        )
    failures = []
    for state in chosen:
        try:
            say("\n".join(worker_lines(ask(state, op, **arguments))))
        except Error as error:
            failures.append(str(error))
    if failures:
        raise Error("\n".join(failures))
