"""Provides /api/pull and /api/delete. They change what is on this machine's disk, and so are controls."""

import asyncio
import contextlib
import logging

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from llmrun import ArgumentError, BusyError, Error, ModelError, Pool, UnknownModelError
from llmrun.config.checks import brief
from llmrun.config.units import size
from llmrun.runtime.pool_admin import is_closed, pull_into, withdrawing
from llmrun.server import openapi
from llmrun.server.http import Json, json_response, parse_body, post_route, run_in_thread, until_client_leaves
from llmrun.server.ollama.dialect import DIALECT
from llmrun.server.ollama.requests import NamingRequest, PullRequest
from llmrun.server.routing import Router
from llmrun.store.client_names import matching_name, source_of
from llmrun.store.removal import removal_of
from llmrun.system.progress import Progress, watched_by
from llmrun.system.terminal import printable

_REPORT_INTERVAL_S = 0.2
_STOPPING = "The server is stopping. Pull again once it is back; what has arrived is kept."

_log = logging.getLogger("llmrun")


def routes(pool: Pool) -> Router:
    router = Router("/api", DIALECT, is_control=True)
    open_pulls: set[_PullResponse] = set()

    @post_route(router, "/pull", PullRequest)
    def pull(body: PullRequest) -> Response:
        return _PullResponse(pool, _name_in(body), body.stream is not False, open_pulls)

    @router.delete("/delete", openapi_extra=openapi.operation(NamingRequest))
    async def delete(request: Request) -> Response:
        data = await request.body()
        await run_in_thread(lambda: _delete(pool, _name_in(parse_body(data, NamingRequest)), bool(open_pulls)))
        return Response()

    return router


class _Abandoned(BaseException):
    """Stops a pull as Ctrl-C would, so that what has arrived is kept for the next."""


class _PullResponse(Response):
    """Runs one pull on a thread, and reports it from the event loop. However the response ends, the pull stops.

    It is in `open_pulls` for as long as its thread runs.
    """

    def __init__(self, pool: Pool, name: str, is_streamed: bool, open_pulls: set["_PullResponse"]) -> None:
        super().__init__()
        self._open_pulls = open_pulls
        self._pool = pool
        self._name = name
        self._is_streamed = is_streamed
        self._steps: dict[str, Progress] = {}  # the latest of each file or conversion, written by the pull's thread
        self._sent: dict[str, Progress] = {}
        self._has_begun = False
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pull = asyncio.create_task(run_in_thread(self._pull))
        leaving = asyncio.create_task(until_client_leaves(receive))
        try:
            while not (pull.done() or leaving.done() or is_closed(self._pool)):
                await asyncio.wait([pull, leaving], timeout=_REPORT_INTERVAL_S, return_when=asyncio.FIRST_COMPLETED)
                if self._is_streamed and not pull.done():
                    await self._write(send)
            if leaving.done():
                return
            # Ollama's CLI takes a stream that is merely cut for a success.
            outcome, status = pull.result() if pull.done() else (DIALECT.error_body(_STOPPING, 503), 503)
            if self._has_begun or (self._is_streamed and status == 200):
                await self._write(send, outcome)
            else:
                await json_response(outcome, status)(scope, receive, send)
        finally:
            self._has_ended = True
            pull.cancel()
            leaving.cancel()

    def _pull(self) -> tuple[Json, int]:
        """Returns the last event, and the status for a response that has not begun."""
        self._open_pulls.add(self)
        try:
            with watched_by(self._note):
                pull_into(self._pool, self._name)
        except _Abandoned:
            _log.info("The pull of %s was cut short.", brief(self._name))
            return {}, 400  # nobody reads it
        except ModelError as error:  # A 503 would have clients try the same name again.
            return DIALECT.error_body(str(error), 400), 400
        except Error as error:
            return DIALECT.describe(error)
        finally:
            self._open_pulls.discard(self)
        _log.info("Pulled %s.", brief(self._name))
        return {"status": "success"}, 200

    def _note(self, step: Progress) -> None:
        if self._has_ended:
            raise _Abandoned
        self._steps[step.title] = step

    async def _write(self, send: Send, outcome: Json | None = None) -> None:
        """Writes the steps that have moved on. If none has, it repeats the last line, so that the client waits."""
        steps = self._steps.copy()
        moved = [step for title, step in steps.items() if self._sent.get(title) != step]
        self._sent = steps
        events = [] if self._has_begun and steps else [{"status": "pulling manifest"}]
        events += map(_progress_event, moved or list(steps.values())[-1:])
        if not self._has_begun:
            self._has_begun = True
            await send(DIALECT.stream_start())
        text = "".join(map(DIALECT.frame, [*events, outcome] if outcome else events))
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not outcome})


def _progress_event(step: Progress) -> Json:
    """Returns a line of the stream. Ollama's CLI draws a bar for each digest, and a spinner for any other status."""
    if not (step.sha256 and step.total_bytes):
        return {"status": printable(step.title)}
    return {
        "status": f"pulling {step.sha256[:12]}",
        "digest": f"sha256:{step.sha256}",
        "total": step.total_bytes,
        "completed": round(step.done * step.total_bytes),
    }


def _name_in(body: NamingRequest) -> str:
    if not body.model_name:
        raise ArgumentError("model is required. Give a model's name.")
    return body.model_name


def _delete(pool: Pool, name: str, is_pulling: bool) -> None:
    """Deletes what `llmrun rm` would for that name, once the pool has let go of it."""
    removal = None
    with contextlib.suppress(UnknownModelError):
        removal = removal_of(source_of(name))
    if not removal:
        if offered := matching_name(name, pool.names()):
            raise ArgumentError(
                f"{offered} is a preset, or a file that llmrun didn't fetch under that name, so nothing was deleted. "
                "`llmrun ls` shows where it is."
            )
        raise UnknownModelError(f"{brief(name)} is not among the models that `llmrun ls` shows. Nothing was deleted.")
    if is_pulling and not removal.model:
        raise ArgumentError(f"{name} is not whole, and a pull is running, so nothing was deleted. Stop that first.")
    try:
        with withdrawing(pool, removal.model) if removal.model else contextlib.nullcontext():
            freed_bytes = removal.delete()
    except BusyError:
        raise ArgumentError(f"{name} has requests open, so nothing was deleted. Try again when they end.") from None
    except OSError as error:
        raise ModelError(f"{name} can't be removed: {error}. Close any program that uses it.") from None
    _log.info("Removed %s, freeing %s.", brief(name), size(freed_bytes))
