"""Implements `llmrun serve`, which checks its flags, takes its port, and hands a pool of models to the server."""

import socket
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.completion import model_names
from llmrun.cli.load_flags import with_load_flags
from llmrun.cli.output import say
from llmrun.cli.parameters import value_flag
from llmrun.cli.sampling_flags import with_sampling_flags
from llmrun.cli.service_unit import PrintUnit, print_unit
from llmrun.cli.shutdown import exit_cleanly_on_request
from llmrun.config.flag_parsers import split_commas
from llmrun.config.server_settings import DEFAULT_DRAIN_S, DEFAULT_HOST, DEFAULT_PORT, ServerSettings
from llmrun.errors import ArgumentError

if TYPE_CHECKING:
    from llmrun import Pool
    from llmrun.server.access import Access


@with_load_flags
@with_sampling_flags
def serve(
    keywords: dict[str, Any],
    settings: Any,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help="By default, all that `llmrun ls` shows.",
            show_default=False,
            autocompletion=model_names,
        ),
    ] = None,
    host: Annotated[str | None, value_flag("--host", metavar="ADDRESS", help=f"By default {DEFAULT_HOST}.")] = None,
    port: Annotated[
        int | None, value_flag("--port", metavar="PORT", help=f"By default {DEFAULT_PORT}; 0 takes any free one.")
    ] = None,
    alias: Annotated[
        list[str] | None, value_flag("-a", "--alias", metavar="NAME,...", help="A lone model's API names.")
    ] = None,
    api_key: Annotated[
        list[str] | None, value_flag("--api-key", metavar="KEY,...", help="Require one of these, except at /health.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without a key.")] = False,
    allow_origin: Annotated[
        list[str] | None,
        value_flag("--allow-origin", metavar="URL,...", help="Other sites whose pages may use it, or `*`."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        value_flag("--allow-host", metavar="NAME,...", help="More names to answer to on loopback, or `*`."),
    ] = None,
    drain: Annotated[
        float | None,
        value_flag(
            "--drain",
            metavar="SECONDS",
            help=f"How long requests may go on after SIGTERM; by default {DEFAULT_DRAIN_S}.",
        ),
    ] = None,
    log_file: Annotated[str | None, value_flag("--log-file", metavar="FILE", help="Append the log here too.")] = None,
    unit: PrintUnit = None,
) -> None:
    """Serve models over the HTTP APIs of OpenAI, Anthropic and Ollama, and a web page."""
    from dataclasses import replace

    from llmrun import Pool
    from llmrun.cli.server_log import server_log
    from llmrun.config.load_options import OPTION_NAMES, load_options
    from llmrun.store.library import Library
    from llmrun.system.sockets import bind, is_loopback

    aliases = split_commas(alias)
    if "" in aliases:
        raise ArgumentError("--alias has an empty value, perhaps from an unset variable. Give one, or leave it out.")
    if aliases and len(models or ()) != 1:
        raise ArgumentError("--alias names one model, so give exactly one. For several, put aliases in --presets.")
    library = Library(keywords["presets"], keywords["models_dir"])
    server = library.server_settings.with_flags(
        host=host,
        port=port,
        api_key=split_commas(api_key) or None,
        insecure=insecure or None,
        allow_origin=split_commas(allow_origin) or None,
        allow_host=split_commas(allow_host) or None,
        drain=drain,
        log_file=log_file,
    )
    access = _access_of(server)
    exit_cleanly_on_request()
    # To print a unit only the address is checked, since the running service may hold the port.
    with bind(server.host, server.port if unit is None else 0) as listener:
        if not (server.api_key or server.insecure or is_loopback(listener.getsockname()[0])):
            raise ArgumentError(
                f"Anyone who can reach {server.host} could use this server. Add --api-key, or else --insecure."
            )
        served = [library.resolve(name) for name in models or ()]
        if unit is not None:
            # Refuse a bad option now, and not when the service starts.
            load_options(None, {name: value for name, value in keywords.items() if name in OPTION_NAMES})
            print_unit(unit, "serve", server.drain, split_commas(api_key))
            return
        if aliases:
            served = [replace(served[0], name=aliases[0], aliases=tuple(aliases[1:]))]
        with server_log(server.log_file), Pool(served, sampling=settings, **keywords) as pool:
            if not served:
                say(f"On offer: {', '.join(pool.names()) or 'nothing yet. `llmrun pull` a model, and it will be'}.")
            _run(pool, access, listener, server.drain)


def _access_of(server: ServerSettings) -> "Access":
    from llmrun.server.access import Access

    hosts = [each.lower() for each in server.allow_host]
    is_ipv6 = ":" in server.host
    if server.host and not is_ipv6:
        hosts.append(server.host.lower())  # the server answers to the name that it was told to listen on
    return Access(server.api_key, [each.lower() for each in server.allow_origin], hosts)


def _run(pool: "Pool", access: "Access", listener: socket.socket, drain_s: float) -> None:
    """Serves until the process is told to stop. Meanwhile this user's other commands can find the server."""
    import secrets
    from dataclasses import replace

    from llmrun.runtime.remote.connection import url_of
    from llmrun.server.serve import run
    from llmrun.system.running_servers import RunningServer, announced
    from llmrun.system.sockets import listen

    own_key = None
    if access.keys:
        own_key = secrets.token_hex(32)
        access = replace(access, keys=(*access.keys, own_key))
    ip, port = listen(listener).getsockname()[:2]
    with announced(RunningServer(url_of(ip, port), own_key)):
        say(f"Listening on http://{f'[{ip}]' if ':' in ip else ip}:{port}")
        run(pool, access, listener, drain_s)
