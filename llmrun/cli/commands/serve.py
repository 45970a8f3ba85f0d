"""Implements `llmrun serve`, which checks its flags, takes its port, and hands a pool of models to the server."""

from typing import Annotated, Any

import typer

from llmrun.cli.commands.running_server import SERVER_PORT
from llmrun.cli.completion import model_names
from llmrun.cli.load_flags import with_load_flags
from llmrun.cli.output import say
from llmrun.cli.parameters import value_flag
from llmrun.cli.service_unit import PrintUnit, print_unit
from llmrun.cli.shutdown import DEFAULT_DRAIN_S, drain_seconds, exit_cleanly_on_request
from llmrun.config.flag_parsers import split_commas
from llmrun.errors import ArgumentError


@with_load_flags
def serve(
    keywords: dict[str, Any],
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="By default, all that `llmrun ls` shows.",
            show_default=False,
            autocompletion=model_names,
        ),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")] = SERVER_PORT,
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
        float, typer.Option(metavar="SECONDS", help="How long requests may go on after SIGTERM.")
    ] = DEFAULT_DRAIN_S,
    unit: PrintUnit = None,
) -> None:
    """Serve models over the HTTP APIs of OpenAI, Anthropic and Ollama, and a web page."""
    import logging
    from dataclasses import replace

    from llmrun import Pool
    from llmrun.config.load_options import OPTION_NAMES, load_options
    from llmrun.server.access import Access
    from llmrun.store.library import Library
    from llmrun.system.sockets import bind, is_loopback, listen

    logger = logging.getLogger("llmrun")
    logger.setLevel(min(logger.level, logging.INFO))  # so that loads, unloads and crashes are logged
    aliases = split_commas(alias)
    keys = split_commas(api_key)
    drain_s = drain_seconds(drain)
    for flag, values in (("--alias", aliases), ("--api-key", keys)):
        if "" in values:
            raise ArgumentError(
                f"{flag} has an empty value, perhaps from an unset variable. Give one, or leave it out."
            )
    if aliases and len(models or ()) != 1:
        raise ArgumentError("--alias names one model, so give exactly one. For several, put aliases in --presets.")
    allowed_origins = [each.lower() for each in split_commas(allow_origin)]
    allowed_hosts = [each.lower() for each in split_commas(allow_host)]
    is_ipv6 = ":" in host
    if host and not is_ipv6:
        allowed_hosts.append(host.lower())  # the server answers to the name that it was told to listen on
    access = Access(keys, allowed_origins, allowed_hosts)
    exit_cleanly_on_request()
    # To print a unit only the address is checked, since the running service may hold the port.
    with bind(host, port if unit is None else 0) as listener:
        if not (keys or insecure or is_loopback(listener.getsockname()[0])):
            raise ArgumentError(
                f"Anyone who can reach {host} could use this server. Add --api-key, or else --insecure."
            )
        library = Library(keywords["presets"], keywords["models_dir"])
        served = [library.resolve(name) for name in models or ()]
        if unit is not None:
            # Refuse a bad option now, and not when the service starts.
            load_options(None, {name: value for name, value in keywords.items() if name in OPTION_NAMES})
            print_unit(unit, "serve", drain_s, keys)
            return
        if aliases:
            served = [replace(served[0], name=aliases[0], aliases=tuple(aliases[1:]))]
        with Pool(served, **keywords) as pool:
            from llmrun.server.serve import run

            if not served:
                say(f"On offer: {', '.join(pool.names()) or 'nothing yet. `llmrun pull` a model, and it will be'}.")
            ip, port = listen(listener).getsockname()[:2]
            url_host = f"[{ip}]" if ":" in ip else ip
            say(f"Listening on http://{url_host}:{port}")
            run(pool, access, listener, drain_s)
