"""Assembles the FastAPI application from the routes, the middleware and the handlers of errors."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from llmrun import Error, Pool
from llmrun.runtime.pool_admin import default_name, presets_error
from llmrun.server import control, ignored_fields, page, python_api
from llmrun.server.access import Access
from llmrun.server.anthropic import routes as anthropic
from llmrun.server.http import Json, json_response, run_in_thread
from llmrun.server.ignored_fields import IgnoredFieldsMiddleware
from llmrun.server.llama_server import routes as llama_server
from llmrun.server.metrics import metrics_of
from llmrun.server.middleware import AdmissionMiddleware
from llmrun.server.ollama import routes as ollama
from llmrun.server.openai import embeddings
from llmrun.server.openai import routes as openai
from llmrun.server.request_log import RequestLog, RequestLogMiddleware
from llmrun.server.routing import Router

# Each has `routes(pool)`, which returns a Router or a list of them.
_API_MODULES = (openai, embeddings, anthropic, ollama, llama_server, control)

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

    log = RequestLog()
    routers = [_health_routes(pool), _status_routes(pool, log), page.routes(), *python_api.routes(pool, log)]
    for module in _API_MODULES:
        made = module.routes(pool)
        routers += made if isinstance(made, list) else [made]
    for router in routers:
        app.include_router(router)

    app.add_middleware(IgnoredFieldsMiddleware)
    app.add_middleware(AdmissionMiddleware, access=access, routers=routers)
    if access.origins:  # added later and so further out, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[each for each in access.origins if each != "*"],
            # Unlike "*", this names the page's origin in the answer, as llama-server does.
            allow_origin_regex=".*" if "*" in access.origins else None,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[ignored_fields.HEADER],
        )
    app.add_middleware(RequestLogMiddleware, log=log)

    _add_error_handlers(app)
    return app


def _health_routes(pool: Pool) -> Router:
    router = Router(is_public=True)

    @router.get("/health")
    @router.get("/v1/health", include_in_schema=False)
    async def health() -> Response:
        if pool.ready:
            return json_response({"status": "ok"})
        states = {each["state"] for each in await run_in_thread(pool.status)}
        state = next((each for each in _UNHEALTHY_MESSAGES if each in states), "loading")
        message = _UNHEALTHY_MESSAGES.get(state, "Loading model")
        error = {"message": message, "type": "unavailable_error", "param": None, "code": state}
        return json_response({"error": error}, 503)

    return router


def _status_routes(pool: Pool, log: RequestLog) -> Router:
    router = Router()

    def content() -> Json:
        return {"models": pool.status(), "default": default_name(pool), "presets_error": presets_error(pool)}

    @router.get("/status")
    async def status() -> Response:
        return json_response(await run_in_thread(content))

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(metrics_of(pool.status(), log.metrics), media_type="text/plain; version=0.0.4; charset=utf-8")

    return router


def _add_error_handlers(app: FastAPI) -> None:
    """Makes every error take the shape of the dialect of the request's router."""

    @app.exception_handler(Error)
    async def llmrun_error(request: Request, error: Error) -> Response:
        body, status = request.scope["dialect"].describe(error)
        return json_response(body, status)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        detail = "llmrun has no such route." if error.detail == "Not Found" else error.detail
        message = f"{request.method} {request.url.path}: {detail}"
        return json_response(request.scope["dialect"].error_body(message, error.status_code), error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def client_left(*_: object) -> Response:
        return Response(status_code=400)  # nobody reads it, but without a handler the log would get a traceback
