"""`llmrun serve`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmrun.cli.load_flags import Model, option, split_commas, with_load_flags
from llmrun.cli.output import say
from llmrun.errors import ArgumentError, Error

if TYPE_CHECKING:
    import socket

    from fastapi import FastAPI

    from llmrun.runtime.supervisor import Supervisor

_SHUTDOWN_GRACE_S = 5


@with_load_flags
def serve(
    keywords: dict[str, Any],
    model: Model = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")] = 8080,
    alias: Annotated[
        list[str] | None, option("-a", "--alias", metavar="NAME,...", help="The model's API names.")
    ] = None,
    api_key: Annotated[
        list[str] | None, option("--api-key", metavar="KEY,...", help="Require one of these, except at /health.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without a key.")] = False,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    import logging

    from llmrun.listening import bind, is_loopback
    from llmrun.runtime.loading import loading
    from llmrun.server.app import create_app

    logger = logging.getLogger("llmrun")
    logger.setLevel(min(logger.level, logging.INFO))  # an engine's death, which otherwise only clients would hear of
    aliases, keys = split_commas(alias), split_commas(api_key)
    for flag, values in (("--alias", aliases), ("--api-key", keys)):
        if "" in values:
            raise ArgumentError(
                f"{flag} has an empty value, perhaps from an unset variable. Give one, or leave it out."
            )
    with bind(host, port) as listener:
        if not (keys or insecure or is_loopback(listener)):
            raise ArgumentError(
                f"Anyone who can reach {host} could use this server. Add --api-key, or else --insecure."
            )
        with loading(model, None, keywords) as (loaded, supervisor), loaded:
            _run(create_app(loaded, aliases, keys), listener, loaded.name, supervisor)


def _run(app: "FastAPI", listener: "socket.socket", name: str, supervisor: "Supervisor") -> None:
    """Answers while the model loads, and stops if it can't be loaded."""
    import threading

    import uvicorn

    from llmrun.runtime.supervisor import EngineKilledError

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: "list[socket.socket] | None" = None) -> None:
            supervisor.close()  # open requests end with an error, where uvicorn would cut them off
            await super().shutdown(sockets)

    server = Server(
        uvicorn.Config(app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_GRACE_S)
    )
    failures: list[Error] = []

    def follow_load() -> None:
        try:
            say(f"{name} is ready. {supervisor.wait_ready().plan}.")
        except EngineKilledError as error:
            say(str(error))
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
