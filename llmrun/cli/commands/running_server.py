"""Implements `llmrun ps` and `llmrun unload`, which talk to a running server over HTTP."""

from typing import Annotated, Any

import typer

from llmrun.cli.completion import model_names
from llmrun.cli.output import print_table, say
from llmrun.cli.parameters import value_flag
from llmrun.config.flag_parsers import split_commas
from llmrun.config.units import size
from llmrun.errors import ArgumentError, Error

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The server's.")]
Port = Annotated[int, typer.Option(min=1, max=65535, metavar="PORT", help="The server's.")]
Key = Annotated[str | None, value_flag("--api-key", metavar="KEY", help="If the server needs one.")]

SERVER_PORT = 8080

_ANSWER_TIMEOUT_S = 120  # long, since a model answers only between its steps
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def ps(host: Host = "127.0.0.1", port: Port = SERVER_PORT, api_key: Key = None) -> None:
    """List the models that the running server has loaded."""
    models = [each for each in _models(host, port, api_key) if each["state"] != "unloaded"]
    if models:
        print_table(("NAME", "STATE", "REQUESTS", "CONTEXT", "MEMORY"), map(_row, models))
    else:
        say("No model is loaded.")


def unload(
    model: Annotated[
        str | None, typer.Argument(help="By default, all.", show_default=False, autocompletion=model_names)
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="SECONDS", help="How long to wait for its running requests.")
    ] = 0,
    host: Host = "127.0.0.1",
    port: Port = SERVER_PORT,
    api_key: Key = None,
) -> None:
    """Free a model's memory in the running server. Its next request loads it again."""
    models = _models(host, port, api_key)
    chosen = [each for each in models if model is None or model in (each["name"], *each["aliases"])]
    if model is not None and not chosen:  # the server might take an unknown name for its default model
        raise ArgumentError(f"The server has no model {model!r}. `llmrun ps` lists those that are loaded.")
    loaded = [each for each in chosen if each["state"] not in ("unloaded", "stopped", "closed")]
    failures = []
    for each in loaded:
        try:
            say(_call(host, port, api_key, "/unload", {"model": each["name"], "timeout": timeout})["message"])
        except Error as error:
            failures.append(str(error))
    if failures:
        raise Error("\n".join(failures))
    if not loaded:
        say(f"{model} is not loaded." if model else "No model is loaded.")


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    """Returns the cells of `ps` for a model's entry in /status."""
    state = ",".join([model["state"], *(flag for flag in ("paused", "emptied", "pinned") if model[flag])])
    context = ""
    memory = ""
    plan = model["plan"] if model["state"] == "ready" else None
    if plan:
        held = ("weights_bytes",) if model["emptied"] else ("weights_bytes", "kv_bytes", "compute_bytes")
        context = str(plan["context"])
        memory = ", ".join(f"{each['name']} {size(sum(each[kind] for kind in held))}" for each in plan["devices"])
    return model["name"], state, str(model["requests"]), context, memory


def _models(host: str, port: int, key: str | None) -> list[dict[str, Any]]:
    """Returns the models' entries in /status."""
    models = _call(host, port, key, "/status").get("models")
    if not isinstance(models, list):
        raise Error(f"What answers at {host}:{port} is not llmrun. Give its --host and --port.")
    return models


def _call(host: str, port: int, key: str | None, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns the server's JSON answer to a GET, or to a POST if there is a body. Raises Error for any failure."""
    import contextlib
    import http.client
    import json

    # The key and the host may come from the variables that `serve` reads: a list of keys, and an address to listen on.
    headers = {}
    if key is not None:
        first_key = split_commas([key])[0]
        headers["X-Api-Key"] = first_key.encode(errors="replace")
    host = _LOOPBACK_FOR_WILDCARD.get(host, host)
    wait_s = _ANSWER_TIMEOUT_S + (body or {}).get("timeout", 0)
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=wait_s)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            content = dict(json.load(response))
            refusal = content["error"]["message"] if response.status != 200 else None
    except OSError as error:
        raise Error(
            f"No server answers at {host}:{port} ({error.strerror or error}). Start `llmrun serve`, or give its "
            "--host and --port."
        ) from None
    except (ValueError, KeyError, TypeError, http.client.HTTPException):
        raise Error(f"No llmrun server understood that at {host}:{port}. Check --host, --port and --api-key.") from None
    if refusal:
        raise Error("The server needs its key. Give it with --api-key." if response.status == 401 else refusal)
    return content
