"""Assembles the FastAPI application from the routes, the middleware and the handlers of errors."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from llmrun import Error, Pool
from llmrun.server import control, page
from llmrun.server.access import Access
from llmrun.server.anthropic import routes as anthropic
from llmrun.server.dialects import dialect_of
from llmrun.server.http import json_response, run_in_thread
from llmrun.server.llama_server import routes as llama_server
from llmrun.server.middleware import AdmissionMiddleware
from llmrun.server.ollama import routes as ollama
from llmrun.server.openai import embeddings
from llmrun.server.openai import routes as openai

_API_MODULES = (openai, embeddings, anthropic, ollama, llama_server)  # each has `routes(pool)`

# The worst state comes first. /health needs no key, so it leaves the reason, with its paths and addresses, to /status.
_UNHEALTHY_MESSAGES = {
    "stopped": "The engine has stopped; /status says why. The next request starts it again.",
    "waiting": "The model is waiting for a worker to come back; /status says which. Requests wait too.",
    "recovering": "The model is being loaded again; /status says why. Requests wait, and then go on.",
}


def create_app(pool: Pool, access: Access) -> FastAPI:
    """Returns the application that serves the pool. It neither loads the pool's models nor closes it."""
    # FastAPI's documentation pages are left out, since they fetch their scripts from another site.
    app = FastAPI(title="llmrun", version=version("llmrun"), docs_url=None, redoc_url=None)

    app.include_router(_status_routes(pool))
    for module in _API_MODULES:
        app.include_router(module.routes(pool))
    controls = control.routes(pool, has_keys=bool(access.keys))
    app.include_router(controls)
    app.include_router(page.routes())

    app.add_middleware(
        AdmissionMiddleware,
        access=access,
        public_paths={"/health", *page.FILES_BY_PATH},
        control_paths={getattr(each, "path", "") for each in controls.routes},
    )
    if access.origins:  # added last and so outermost, since a browser's preflight has no key
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])

    _add_error_handlers(app)
    return app


def _status_routes(pool: Pool) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        if pool.ready:
            return json_response({"status": "ok"})
        states = {each["state"] for each in await run_in_thread(pool.status)}
        state = next((each for each in _UNHEALTHY_MESSAGES if each in states), "loading")
        message = _UNHEALTHY_MESSAGES.get(state, "Loading model")
        error = {"message": message, "type": "unavailable_error", "param": None, "code": state}
        return json_response({"error": error}, 503)

    @router.get("/status")
    async def status() -> Response:
        return json_response({"models": await run_in_thread(pool.status)})

    return router


def _add_error_handlers(app: FastAPI) -> None:
    """Makes every error take the shape of the dialect that the request's path belongs to."""

    @app.exception_handler(Error)
    async def llmrun_error(request: Request, error: Error) -> Response:
        body, status = dialect_of(request.url.path).describe(error)
        return json_response(body, status)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        detail = "llmrun has no such route." if error.detail == "Not Found" else error.detail
        message = f"{request.method} {request.url.path}: {detail}"
        return json_response(dialect_of(request.url.path).error_body(message, error.status_code), error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def client_left(*_: object) -> Response:
        return Response(status_code=400)  # nobody reads it, but without a handler the log would get a traceback
