"""`llmrun serve`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.load_flags import option, split_commas, with_load_flags
from llmrun.cli.output import say
from llmrun.errors import ArgumentError, Error

if TYPE_CHECKING:
    import socket

    from llmrun import Pool

_SHUTDOWN_GRACE_S = 5


@with_load_flags
def serve(
    keywords: dict[str, Any],
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="By default, all that `llmrun ls` shows.", show_default=False),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")] = 8080,
    alias: Annotated[
        list[str] | None, option("-a", "--alias", metavar="NAME,...", help="A lone model's API names.")
    ] = None,
    api_key: Annotated[
        list[str] | None, option("--api-key", metavar="KEY,...", help="Require one of these, except at /health.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without a key.")] = False,
) -> None:
    """Serve models over the HTTP APIs of OpenAI, Anthropic and Ollama."""
    import logging
    from dataclasses import replace

    from llmrun import Pool
    from llmrun.listening import bind, is_loopback
    from llmrun.store.library import Library

    logger = logging.getLogger("llmrun")
    logger.setLevel(min(logger.level, logging.INFO))  # loads, unloads and an engine's death
    aliases, keys = split_commas(alias), split_commas(api_key)
    for flag, values in (("--alias", aliases), ("--api-key", keys)):
        if "" in values:
            raise ArgumentError(
                f"{flag} has an empty value, perhaps from an unset variable. Give one, or leave it out."
            )
    if aliases and len(models or ()) != 1:
        raise ArgumentError("--alias names one model, so give exactly one. For several, put aliases in --presets.")
    with bind(host, port) as listener:
        if not (keys or insecure or is_loopback(listener)):
            raise ArgumentError(
                f"Anyone who can reach {host} could use this server. Add --api-key, or else --insecure."
            )
        offers = list(map(Library(keywords["presets"], keywords["models_dir"]).resolve, models or ()))
        if aliases:
            offers = [replace(offers[0], name=aliases[0], aliases=tuple(aliases[1:]))]
        with Pool(offers, **keywords) as pool:
            if not offers:
                say(f"On offer: {', '.join(pool.names()) or 'nothing yet. `llmrun pull` a model, and it will be'}.")
            _run(pool, keys, listener)


def _run(pool: "Pool", keys: list[str], listener: "socket.socket") -> None:
    """Answers while the first models load, and stops if one can't be loaded."""
    import threading

    import uvicorn

    from llmrun.server.app import create_app

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: "list[socket.socket] | None" = None) -> None:
            pool.close()  # open requests end with an error, where uvicorn would cut them off
            await super().shutdown(sockets)

    config = uvicorn.Config(
        create_app(pool, keys),
        log_level="warning",
        ws="none",
        lifespan="off",
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
    )
    server = Server(config)
    failures: list[Error] = []

    def follow_load() -> None:
        try:
            pool.preload()
        except Error as error:
            if not server.should_exit:
                failures.append(error)
                server.should_exit = True

    ip, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # another server bound the port while this one was starting too
        raise Error(f"Can't listen on {ip}:{port}: {error.strerror}. Pick another port.") from None
    say(f"Listening on http://{f'[{ip}]' if ':' in ip else ip}:{port}")
    threading.Thread(target=follow_load, daemon=True).start()
    server.run([listener])
    if failures:
        raise failures[0]
