"""Provides the control routes, which pause, flush, reload and unload a model.

They have SGLang's names, fields and status codes where it has the route.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Literal, TypeVar

from fastapi import Request, Response

from llmrun import ArgumentError, BusyError, Error, Model, Pool, UnknownModelError
from llmrun.config.checks import brief
from llmrun.server import openapi
from llmrun.server.dialects import DEFAULT_DIALECT
from llmrun.server.http import Body, Items, Json, json_response, parse_body, run_in_thread
from llmrun.server.request_fields import supported_fields
from llmrun.server.request_record import requested_model
from llmrun.server.routing import Router
from llmrun.store.client_names import matching_name


class Addressed(Body):
    """Names the model that a control is for."""

    model: str | None = None


class Waiting(Addressed):
    """Holds a control request with the seconds that it may wait for open requests to end. None is no limit."""

    timeout: float | None = 0


class PauseRequest(Addressed):
    """Holds the arguments of `Model.pause`."""

    mode: str = "in_place"
    empty_device_cache: bool = False


class UpdateRequest(Addressed):
    """Holds the arguments of `Model.reload`. The last two fields are SGLang's, and can ask for nothing else."""

    model_path: str | None = None
    lora: Items[str] | str | None = None
    timeout: float | None = None
    abort_all_requests: bool = False
    flush_cache: Literal[True] = True
    load_format: Literal["auto", "gguf"] | None = None


A = TypeVar("A", bound=Addressed)


def routes(pool: Pool) -> Router:
    router = Router(is_control=True)

    def control(path: str, body_type: type[A], refusal: type[Error] = BusyError) -> Callable[..., None]:
        """Returns a decorator that adds a control's route. An error of the type `refusal` has status 400."""

        def register(handler: Callable[[Model, A], Json]) -> None:
            @router.post(path, name=handler.__name__, openapi_extra=openapi.operation(body_type, required=False))
            async def route(request: Request) -> Response:
                try:
                    body = await _read_body(request, body_type)
                    result = await run_in_thread(lambda: handler(controlled_model(pool, body.model), body))
                except Error as error:
                    return _failure_response(error, refusal)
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
        paused_requests = status["requests"] if status["paused"] else 0
        return {"message": "Weights updated.", "num_paused_requests": paused_requests}

    @control("/unload", Waiting)
    def unload(model: Model, body: Waiting) -> Json:
        model.unload(timeout=body.timeout)
        return {"message": f"Unloaded {model.name}."}

    @router.get("/memory")
    async def memory(request: Request) -> Response:
        body = await _read_body(request, Addressed)
        devices = await run_in_thread(lambda: controlled_model(pool, body.model).memory())
        return json_response({"devices": [{"name": name, **asdict(each)} for name, each in devices.items()]})

    return router


def controlled_model(pool: Pool, name: str | None) -> Model:
    """Returns the model like `Pool.get`, but among several a misspelt name doesn't fall back to the default."""
    model = requested_model(pool, name)
    if name is not None and not matching_name(name, (model.name, *model.aliases)) and len(pool.status()) > 1:
        raise UnknownModelError(f"There is no model {brief(name)} here. There are: {', '.join(pool.names())}.")
    return model


def _failure_response(error: Error, refusal: type[Error]) -> Response:
    """Returns a response that has both SGLang's fields and OpenAI's `error`."""
    if isinstance(error, refusal) and not isinstance(error, ArgumentError):
        error = ArgumentError(str(error))
    body, status = DEFAULT_DIALECT.describe(error)
    return json_response({"success": False, "message": str(error), **body}, status)


async def _read_body(request: Request, body_type: type[A]) -> A:
    """Returns a control's arguments. The body may be empty, and `model` and `timeout` may come in the query."""
    allowed = [name for name in ("model", "timeout") if name in body_type.model_fields]
    query = supported_fields(request.query_params, allowed)
    if "timeout" in query:
        try:
            query["timeout"] = float(query["timeout"])
        except ValueError:
            raise ArgumentError(f"timeout must be a number of seconds, not {brief(query['timeout'])}.") from None
    data = (await request.body()).strip() or b"{}"
    return parse_body(data, body_type).model_copy(update=query)
