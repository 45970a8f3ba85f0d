"""The control routes. They have SGLang's names, fields and status codes where it has the route."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Literal, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from llmrun import ArgumentError, BusyError, Error, Model, Pool, UnknownModelError
from llmrun.config.checks import brief, known_names
from llmrun.server import openapi
from llmrun.server.dialects import Dialect
from llmrun.server.http import Body, Items, Json, blocking, json_response, parse_body
from llmrun.system.sockets import is_loopback


class Addressed(Body):
    model: str | None = None


class Waiting(Addressed):
    timeout: float | None = 0


class PauseRequest(Addressed):
    mode: str = "in_place"
    empty_device_cache: bool = False


class UpdateRequest(Addressed):
    model_path: str | None = None
    lora: Items[str] | str | None = None
    timeout: float | None = None
    abort_all_requests: bool = False
    flush_cache: Literal[True] = True
    load_format: Literal["auto", "gguf"] | None = None


A = TypeVar("A", bound=Addressed)


def routes(pool: Pool, has_keys: bool) -> APIRouter:
    async def check_client(request: Request) -> None:
        if not (has_keys or (request.client and is_loopback(request.client.host))):
            raise HTTPException(403, "From another machine, this route needs a server with --api-key.")

    router = APIRouter(dependencies=[Depends(check_client)])

    def control(path: str, shape: type[A], refusal: type[Error] = BusyError) -> Callable[..., None]:
        """A refusal has status 400."""

        def register(act: Callable[[Model, A], Json]) -> None:
            @router.post(path, name=act.__name__, openapi_extra=openapi.operation(shape, required=False))
            async def route(request: Request) -> Response:
                try:
                    body = await _read(request, shape)
                    result = await blocking(lambda: act(_exactly(pool, body.model), body))
                except Error as error:
                    refused = isinstance(error, refusal) and not isinstance(error, ArgumentError)
                    content, status = Dialect().describe(ArgumentError(str(error)) if refused else error)
                    return json_response({"success": False, "message": str(error), **content}, status)
                return json_response({"success": True, **result})

        return register

    @control("/flush_cache", Waiting)
    def flush(model: Model, body: Waiting) -> Json:
        model.flush_cache(timeout=body.timeout)
        return {"message": "Cache flushed."}

    @control("/empty_device_cache", Waiting)
    def empty(model: Model, body: Waiting) -> Json:
        return {"message": "Device cache emptied.", "freed_bytes": model.empty_device_cache(timeout=body.timeout)}

    @control("/pause_generation", PauseRequest)
    def pause(model: Model, body: PauseRequest) -> Json:
        freed_bytes = model.pause(body.mode, empty_device_cache=body.empty_device_cache)
        return {"message": "Generation paused.", "status": "ok", "freed_bytes": freed_bytes}

    @control("/continue_generation", Addressed)
    def resume(model: Model, _: Addressed) -> Json:
        model.resume()
        return {"message": "Generation continued.", "status": "ok"}

    @control("/update_weights_from_disk", UpdateRequest, refusal=Error)
    def update(model: Model, body: UpdateRequest) -> Json:
        model.reload(body.model_path, lora=body.lora, timeout=body.timeout, abort=body.abort_all_requests)
        status = model.status()
        return {"message": "Weights updated.", "num_paused_requests": status["requests"] * status["paused"]}

    @control("/unload", Waiting)
    def unload(model: Model, body: Waiting) -> Json:
        model.unload(timeout=body.timeout)
        return {"message": f"Unloaded {model.name}."}

    @router.get("/memory")
    async def memory(request: Request) -> Response:
        body = await _read(request, Addressed)
        devices = await blocking(lambda: _exactly(pool, body.model).memory())
        return json_response({"devices": [{"name": name, **asdict(each)} for name, each in devices.items()]})

    return router


def _exactly(pool: Pool, name: str | None) -> Model:
    """Among several, a misspelt name must not reach the default."""
    model = pool.get(name)
    if name not in (None, model.name, model.name.removesuffix(":latest"), *model.aliases) and pool.status()[1:]:
        raise UnknownModelError(f"There is no model {brief(name)} here. There are: {', '.join(pool.names())}.")
    return model


async def _read(request: Request, shape: type[A]) -> A:
    """The body may be empty, and `model` and `timeout` may come in the query."""
    query: Json = dict(request.query_params)
    known_names("query parameter here", query, [name for name in ("model", "timeout") if name in shape.model_fields])
    if "timeout" in query:
        try:
            query["timeout"] = float(query["timeout"])
        except ValueError:
            raise ArgumentError(f"timeout must be a number of seconds, not {brief(query['timeout'])}.") from None
    return parse_body((await request.body()).strip() or b"{}", shape).model_copy(update=query)
