"""Implements `llmrun ps` and `llmrun unload`, which talk to a running server over HTTP."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.completion import model_names
from llmrun.cli.output import print_table, say
from llmrun.cli.parameters import value_flag
from llmrun.config.flag_parsers import split_commas
from llmrun.config.server_settings import DEFAULT_HOST, DEFAULT_PORT
from llmrun.config.units import size
from llmrun.errors import ArgumentError, Error

if TYPE_CHECKING:
    from llmrun.runtime.remote.connection import Server

Host = Annotated[str | None, value_flag("--host", metavar="ADDRESS", help="The server's; by default your own one's.")]
Port = Annotated[
    int | None,
    typer.Option(min=1, max=65535, metavar="PORT", show_default=False, help="The server's; likewise, or else 8080."),
]
Key = Annotated[str | None, value_flag("--api-key", metavar="KEY", help="If the server needs one, and isn't yours.")]

_ANSWER_TIMEOUT_S = 120  # long, since a model answers only between its steps


def ps(host: Host = None, port: Port = None, api_key: Key = None) -> None:
    """List the models that the running server has loaded."""
    _, models = _server_and_models(host, port, api_key)
    loaded = [each for each in models if each["state"] != "unloaded"]
    if loaded:
        print_table(("NAME", "STATE", "REQUESTS", "CONTEXT", "MEMORY"), map(_row, loaded))
    else:
        say("No model is loaded.")


def unload(
    model: Annotated[
        str | None, typer.Argument(help="By default, all.", show_default=False, autocompletion=model_names)
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="SECONDS", help="How long to wait for its running requests.")
    ] = 0,
    host: Host = None,
    port: Port = None,
    api_key: Key = None,
) -> None:
    """Free a model's memory in the running server. Its next request loads it again."""
    server, models = _server_and_models(host, port, api_key, model)
    chosen = [each for each in models if _is_named(each, model)]
    if model is not None and not chosen:  # the server might take an unknown name for its default model
        raise ArgumentError(f"The server has no model {model!r}. `llmrun ps` lists those that are loaded.")
    loaded = [each for each in chosen if each["state"] not in ("unloaded", "stopped", "closed")]
    failures = []
    for each in loaded:
        try:
            body = {"model": each["name"], "timeout": timeout}
            say(server.call("/unload", body, _ANSWER_TIMEOUT_S + timeout)["message"])
        except Error as error:
            failures.append(str(error))
    if failures:
        raise Error("\n".join(failures))
    if not loaded:
        say(f"{model} is not loaded." if model else "No model is loaded.")


def first_key(keys: str | None) -> str | None:
    """Returns one key of --api-key, whose variable may hold the list that `serve` reads."""
    return None if keys is None else split_commas([keys])[0]


def _server_and_models(
    host: str | None, port: int | None, key: str | None, name: str | None = None
) -> tuple["Server", list[dict[str, Any]]]:
    """Returns the server that the flags mean, and its entries in /status. Any failure has the exit status 1."""
    from llmrun.runtime.remote.connection import DEFAULT_URL, Server, url_of

    own = Server.own() if host is None and port is None else []
    own.sort(key=lambda each: each.url != DEFAULT_URL)
    try:
        url = url_of(host or DEFAULT_HOST, port or DEFAULT_PORT)
        found = [(each, each.models(_ANSWER_TIMEOUT_S)) for each in own or [Server.at(url, first_key(key))]]
    except Error as error:
        raise Error(str(error)) from None
    return next((each for each in found if any(_is_named(model, name) for model in each[1])), found[0])


def _is_named(model: dict[str, Any], name: str | None) -> bool:
    return name is None or name in (model["name"], *model["aliases"])


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    """Returns the cells of `ps` for a model's entry in /status."""
    from llmrun.runtime.holders import held_bytes_of

    state = ",".join([model["state"], *(flag for flag in ("paused", "emptied", "pinned") if model[flag])])
    context = str(model["plan"]["context"]) if model["state"] == "ready" else ""
    memory = ", ".join(f"{device} {size(count)}" for device, count in held_bytes_of(model).items())
    if model.get("loaded_as", model["name"]) != model["name"]:
        memory = f"shared with {model['loaded_as']}"
    return model["name"], state, str(model["requests"]), context, memory
