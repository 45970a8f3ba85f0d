"""Assembles the routes, behind the API key."""

import secrets
from collections.abc import Sequence

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llmrun import Error, Pool
from llmrun.server import anthropic, control, embeddings, llama_server, ollama, openai, responses
from llmrun.server.dialects import dialect_of
from llmrun.server.wire import blocking, json_response

# /health needs no key, so it leaves the reason, with its paths and addresses, to /status.
_TROUBLES = {
    "stopped": "The engine has stopped; /status says why. The next request starts it again.",
    "waiting": "The model is waiting for a worker to come back; /status says which. Requests wait too.",
    "recovering": "The model is being loaded again; /status says why. Requests wait, and then go on.",
}


def create_app(pool: Pool, api_keys: Sequence[str]) -> FastAPI:
    app = FastAPI(title="llmrun", openapi_url=None)

    @app.get("/health")
    async def health() -> Response:
        if pool.ready:
            return json_response({"status": "ok"})
        states = {each["state"] for each in await blocking(pool.status)}
        state = next((each for each in _TROUBLES if each in states), "loading")
        error = {"message": _TROUBLES.get(state, "Loading model"), "type": "unavailable_error", "param": None}
        return json_response({"error": error | {"code": state}}, 503)

    ours = APIRouter()

    @ours.get("/status")
    async def status() -> Response:
        return json_response({"models": await blocking(pool.status)})

    async def check_key(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offers = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        if not any(
            secrets.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers for key in api_keys
        ):
            raise HTTPException(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")

    dialects = (openai, responses, embeddings, anthropic, ollama, llama_server)
    for router in (*(each.routes(pool) for each in dialects), control.routes(pool, bool(api_keys)), ours):
        app.include_router(router, dependencies=[Depends(check_key)] if api_keys else [])

    @app.exception_handler(Error)
    async def our_error(request: Request, error: Error) -> Response:
        return json_response(*dialect_of(request.url.path).describe(error))

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        dialect = dialect_of(request.url.path)
        if error.status_code == 401:
            return json_response(dialect.error(error.detail, 401, "invalid_api_key"), 401)
        detail = "llmrun has no such route." if error.detail == "Not Found" else error.detail
        message = f"{request.method} {request.url.path}: {detail}"
        return json_response(dialect.error(message, error.status_code), error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def client_left(*_: object) -> Response:
        return Response(status_code=400)

    return app
