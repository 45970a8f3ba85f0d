"""Gives the routes their HTTP plumbing: reading a body, running blocking code, and writing JSON."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import anyio
import pydantic
from fastapi import APIRouter, Request, Response
from starlette.types import Receive

from llmrun import ArgumentError
from llmrun.config.checks import brief
from llmrun.server import limits, openapi
from llmrun.server.ignored_fields import note_ignored

Json = dict[str, Any]
B = TypeVar("B", bound=pydantic.BaseModel)
T = TypeVar("T")

Items = Annotated[list[T], pydantic.Field(fail_fast=True)]
"""A list whose validation ends at its first error. A million errors would take seconds."""

encode_json = json.JSONEncoder(separators=(",", ":")).encode


class Body(pydantic.BaseModel, strict=True, extra="ignore"):
    """Is the base of every request's body, and of the objects in it. No value is coerced.

    `parse_body` notes the undeclared fields as ignored. A subclass with `extra="allow"` sorts them out itself, by
    passing its `model_extra` to `supported_fields`.
    """

    # For /openapi.json, the schemas of the fields that a subclass passes on for the Python API to check.
    openapi_fields: ClassVar[Json] = {}


def post_route(
    router: APIRouter, path: str, body_type: type[B], aliases: Sequence[str] = ()
) -> Callable[[Callable[[B], Response]], None]:
    """Returns a decorator that adds a POST route. The handler gets the parsed body on a thread, and so may block.

    The body is read as JSON whatever the Content-Type says, since `curl -d` calls it a form. The `aliases` are further
    paths, which /openapi.json leaves out.
    """

    def register(handler: Callable[[B], Response]) -> None:
        @router.post(path, name=handler.__name__, openapi_extra=openapi.operation(body_type))
        async def route(request: Request) -> Response:
            data = await request.body()
            return await run_in_thread(lambda: handler(parse_body(data, body_type)))

        for alias in aliases:
            router.add_api_route(alias, route, methods=["POST"], include_in_schema=False)

    return register


def parse_body(data: bytes, body_type: type[B]) -> B:
    """Returns the validated body. Raises ArgumentError, which names the first wrong field."""
    brackets_and_keys = data.count(b"[") + data.count(b"{") + data.count(b'":')
    if data.count(b",") > limits.BODY_COMMAS or brackets_and_keys > limits.BODY_BRACKETS:
        raise ArgumentError(
            f"The request's body has more than {limits.BODY_COMMAS:,} commas, or {limits.BODY_BRACKETS:,} brackets "
            "and keys. Send less at a time."
        )
    try:
        body = body_type.model_validate_json(data, extra="allow")
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False)[0]
        field = ".".join(map(str, first["loc"])) or "The request's body"
        shown = "" if first["type"] in ("missing", "json_invalid") else f" (got {brief(first['input'])})"
        raise ArgumentError(f"{field}: {first['msg']}{shown}.") from None
    _note_undeclared(body, "")
    return body


def _note_undeclared(body: pydantic.BaseModel, where: str) -> None:
    if body.model_config.get("extra") != "allow":
        for name in body.model_extra or ():
            note_ignored(name, where)
    for name, value in vars(body).items():
        path = f"{where}.{name}" if where else name
        if isinstance(value, Body):
            _note_undeclared(value, path)
        elif isinstance(value, list) and value and isinstance(value[0], Body):
            for item in value:
                _note_undeclared(item, f"{path}[]")


async def run_in_thread(function: Callable[[], T]) -> T:
    """Runs blocking code off the event loop. If the caller is cancelled, the thread is left to finish by itself.

    Some calls wait for minutes, for a load or for other requests, and would fill a bounded pool. So each has a limiter
    of its own, and gets a thread at once.
    """
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


async def until_client_leaves(receive: Receive) -> None:
    """Returns when the client has disconnected. Call it only after the request's body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(content: Json | list[Json], status: int = 200) -> Response:
    """Returns a JSON response. A 429 also tells the client when to try again."""
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(encode_json(content), status, headers, media_type="application/json")
