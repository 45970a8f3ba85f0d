"""What all routes share: reading a body, writing JSON, and noticing a client leave."""

import asyncio
import contextlib
import datetime
import json
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import anyio
import pydantic
from fastapi import APIRouter, Request, Response

from llmrun import ArgumentError, Model, Reply, Stream
from llmrun.config.checks import brief
from llmrun.server import limits, openapi

Json = dict[str, Any]
B = TypeVar("B", bound=pydantic.BaseModel)
T = TypeVar("T")

_MOST_FAULTS = 1000  # pydantic lists all or none, and takes seconds for very many
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Items = Annotated[list[T], pydantic.Field(fail_fast=True)]
"""A list whose check ends at its first fault. A million faults would take seconds."""

encode = json.JSONEncoder(separators=(",", ":")).encode


class Body(pydantic.BaseModel, strict=True, extra="forbid"):
    described: ClassVar[Json] = {}  # for /openapi.json


def posted(router: APIRouter, path: str, shape: type[B]) -> Callable[[Callable[[B], Response]], None]:
    """Adds a route that may block. Its body is JSON whatever the Content-Type says, since `curl -d` says otherwise."""

    def register(answer: Callable[[B], Response]) -> None:
        @router.post(path, name=answer.__name__, openapi_extra=openapi.operation(shape))
        async def route(request: Request) -> Response:
            data = await request.body()
            return await blocking(lambda: answer(parse_body(data, shape)))

    return register


def parse_body(data: bytes, shape: type[B]) -> B:
    if data.count(b",") > limits.BODY_COMMAS or sum(map(data.count, (b"[", b"{", b'":'))) > limits.BODY_BRACKETS:
        raise ArgumentError(
            f"The request's body has more than {limits.BODY_COMMAS:,} commas, or {limits.BODY_BRACKETS:,} brackets "
            "and keys. Send less at a time."
        )
    try:
        return shape.model_validate_json(data)
    except pydantic.ValidationError as error:
        if error.error_count() > _MOST_FAULTS:
            raise ArgumentError(f"The request has {error.error_count():,} unknown or wrong fields. Check it.") from None
        first = error.errors(include_url=False)[0]
        field = ".".join(map(str, first["loc"])) or "The request's body"
        shown = "" if first["type"] in ("missing", "json_invalid") else f" (got {brief(first['input'])})"
        raise ArgumentError(f"{field}: {first['msg']}{shown}.") from None


async def blocking(function: Callable[[], T]) -> T:
    """Some calls wait for minutes, for a load or for other requests, so each gets a thread. None delays an exit."""
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


def json_response(content: Json, status: int = 200) -> Response:
    return Response(
        encode(content), status, {"Retry-After": "1"} if status == 429 else None, media_type="application/json"
    )


def name_for(model: Model, asked: str | None) -> str:
    return asked if asked and asked in model.aliases else model.name


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")


def timings_of(reply: Reply) -> Json:
    """llama-server's object."""
    usage, timings = reply.usage, reply.timings
    result: Json = {
        "cache_n": usage.cached_tokens,
        "draft_n": timings.draft_tokens,
        "draft_n_accepted": timings.draft_tokens_accepted,
    }
    for phase, tokens, seconds, speed in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, timings.prefill_s, timings.prefill_tokens_per_s),
        ("predicted", usage.completion_tokens, timings.decode_s, timings.decode_tokens_per_s),
    ):
        result |= {
            f"{phase}_n": tokens,
            f"{phase}_ms": seconds * 1000,
            f"{phase}_per_token_ms": 1000 / speed if speed else 0.0,
            f"{phase}_per_second": speed,
        }
    return result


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
