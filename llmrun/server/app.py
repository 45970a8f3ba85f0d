"""Assembles the routes, behind the door."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from llmrun import Error, Pool
from llmrun.server import control, page
from llmrun.server.access import Access
from llmrun.server.anthropic import routes as anthropic
from llmrun.server.dialects import dialect_of
from llmrun.server.http import blocking, json_response
from llmrun.server.llama_server import routes as llama_server
from llmrun.server.middleware import AdmissionMiddleware
from llmrun.server.ollama import routes as ollama
from llmrun.server.openai import embeddings, responses_requests
from llmrun.server.openai import routes as openai

# /health needs no key, so it leaves the reason, with its paths and addresses, to /status.
_TROUBLES = {
    "stopped": "The engine has stopped; /status says why. The next request starts it again.",
    "waiting": "The model is waiting for a worker to come back; /status says which. Requests wait too.",
    "recovering": "The model is being loaded again; /status says why. Requests wait, and then go on.",
}


def create_app(pool: Pool, access: Access) -> FastAPI:
    # FastAPI's pages for the description fetch their scripts from elsewhere.
    app = FastAPI(title="llmrun", version=version("llmrun"), docs_url=None, redoc_url=None)

    @app.get("/health")
    async def health() -> Response:
        if pool.ready:
            return json_response({"status": "ok"})
        states = {each["state"] for each in await blocking(pool.status)}
        state = next((each for each in _TROUBLES if each in states), "loading")
        error = {"message": _TROUBLES.get(state, "Loading model"), "type": "unavailable_error", "param": None}
        return json_response({"error": error | {"code": state}}, 503)

    @app.get("/status")
    async def status() -> Response:
        return json_response({"models": await blocking(pool.status)})

    controls = control.routes(pool, bool(access.keys))
    dialects = (openai, responses_requests, embeddings, anthropic, ollama, llama_server)
    for router in (*(each.routes(pool) for each in dialects), controls, page.routes()):
        app.include_router(router)

    unqueued = {getattr(each, "path", "") for each in controls.routes}
    app.add_middleware(AdmissionMiddleware, access=access, public={"/health", *page.PATHS}, unqueued=unqueued)
    if access.origins:  # outermost, since a browser's preflight has no key
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(Error)
    async def our_error(request: Request, error: Error) -> Response:
        return json_response(*dialect_of(request.url.path).describe(error))

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        detail = "llmrun has no such route." if error.detail == "Not Found" else error.detail
        message = f"{request.method} {request.url.path}: {detail}"
        return json_response(dialect_of(request.url.path).error(message, error.status_code), error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def client_left(*_: object) -> Response:
        return Response(status_code=400)

    return app
