"""What all routes share: reading a body, writing JSON, errors in OpenAI's shape, and noticing a client leave."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic
from fastapi import Request, Response

from llmrun import ArgumentError, ContextOverflowError, Error, Stream, UnknownModelError
from llmrun.checks import brief

Json = dict[str, Any]
B = TypeVar("B", bound=pydantic.BaseModel)
T = TypeVar("T")

# Some calls wait for minutes, for a load or for requests to finish. asyncio's few threads would soon all be taken.
_threads = ThreadPoolExecutor(512, "llmrun_server")

encode = json.JSONEncoder(separators=(",", ":")).encode


class Body(pydantic.BaseModel, strict=True, extra="forbid"):
    pass


async def read_body(request: Request, shape: type[B]) -> B:
    """As JSON whatever the Content-Type says, since `curl -d` says otherwise."""
    return parse_body(await request.body(), shape)


def parse_body(data: bytes, shape: type[B]) -> B:
    try:
        return shape.model_validate_json(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "The request's body"
        shown = "" if first["type"] in ("missing", "json_invalid") else f" (got {brief(first['input'])})"
        raise ArgumentError(f"{field}: {first['msg']}{shown}.") from None


async def blocking(function: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, function)


def json_response(content: Json, status: int = 200) -> Response:
    return Response(encode(content), status, media_type="application/json")


def error_body(message: str, kind: str, code: str | None = None) -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def describe(error: Error) -> tuple[Json, int]:
    if isinstance(error, UnknownModelError):
        return error_body(str(error), "invalid_request_error", "model_not_found"), 404
    if isinstance(error, ArgumentError):
        code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else None
        return error_body(str(error), "invalid_request_error", code), 400
    return error_body(str(error), "server_error"), 503


@contextlib.asynccontextmanager
async def while_connected(request: Request, streams: Sequence[Stream]) -> AsyncIterator[None]:
    """Cancels the streams if the client leaves. A failed write would tell too late for one that is still queued."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        for stream in streams:
            stream.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
