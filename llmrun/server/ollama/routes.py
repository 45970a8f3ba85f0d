"""Provides Ollama's routes, and applies the `keep_alive` of their requests."""

import time

from fastapi import HTTPException, Response

from llmrun import Model, ModelError, Pool, UnknownModelError
from llmrun.config.checks import brief
from llmrun.outputs import Results
from llmrun.runtime.local_model import seconds_until_unload, unload_when_idle
from llmrun.server import limits
from llmrun.server.control import controlled_model
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import json_response, post_route
from llmrun.server.ollama import model_cards, store_routes
from llmrun.server.ollama.dialect import DIALECT
from llmrun.server.ollama.replies import OllamaFormat, nanoseconds
from llmrun.server.ollama.requests import (
    EmbeddingsRequest,
    EmbedRequest,
    GenerateRequest,
    ModelRequest,
    OllamaChatRequest,
    ShowRequest,
)
from llmrun.server.prompts import prompts_of
from llmrun.server.reply_fields import with_dimensions
from llmrun.server.request_record import noted, requested_model
from llmrun.server.routing import Router
from llmrun.store.client_names import matching_name

_VERSION = "0.24.0"  # of Ollama, which clients compare to find out what they may send

_USE_A_FILE = "llmrun reads a GGUF where it is. Give its path to `llmrun serve`, or its folder to --models-dir."
_USE_THE_HUB = "To share a model, upload the GGUF that `llmrun ls` shows to Hugging Face."
# What to do in place of each route that llmrun leaves out.
_LEFT_OUT = {
    "/create": f"To give a model a name, a system prompt or settings, write a preset in presets.toml. {_USE_A_FILE}",
    "/blobs/{digest}": _USE_A_FILE,
    "/copy": "To give a model another name, write a preset in presets.toml, or start llmrun with --alias.",
    "/push": _USE_THE_HUB,
    "/me": f"It has no account at ollama.com. {_USE_THE_HUB}",  # which `ollama push` asks first
}


def routes(pool: Pool) -> list[Router]:
    router = Router("/api", DIALECT)
    _add_generation(router, pool)
    _add_embedding(router, pool)
    _add_descriptions(router, pool)
    for path, advice in _LEFT_OUT.items():
        _add_refusal(router, path, advice)
    return [router, store_routes.routes(pool)]


def _add_generation(router: Router, pool: Pool) -> None:
    def write(body: OllamaChatRequest | GenerateRequest) -> Response:
        keep_alive_s = body.keep_alive_s
        is_stop = body.is_empty and keep_alive_s == 0
        model = controlled_model(pool, body.model or None) if is_stop else requested_model(pool, body.model)
        conversation = body.conversation() if isinstance(body, GenerateRequest) else None
        format = OllamaFormat(body.model or model.name, isinstance(body, OllamaChatRequest), conversation)
        if body.is_empty:
            body.keywords(model)  # so that a client learns of a bad option before its first prompt
            _apply_keep_alive(pool, model, keep_alive_s)
            if not is_stop:
                model.load()
            return json_response(format.without_reply("unload" if is_stop else "load"))
        stream = body.start(model)
        _apply_keep_alive(pool, model, keep_alive_s)
        return GenerationResponse([stream], format, is_streamed=body.stream is not False)

    post_route(router, "/chat", OllamaChatRequest)(write)
    post_route(router, "/generate", GenerateRequest)(write)


def _add_embedding(router: Router, pool: Pool) -> None:
    def vectors_of(model: Model, body: ModelRequest, texts: list[str], **options: bool) -> tuple[Results, float]:
        """Returns the vectors, and the seconds that the load took. With no text, it only loads the model."""
        keep_alive_s = body.keep_alive_s
        body.keywords(model)  # they change no embedding, but are checked and noted
        started_at = time.monotonic()
        model.load()
        load_s = time.monotonic() - started_at
        vectors = noted(model.embed(texts, **options))
        _apply_keep_alive(pool, model, keep_alive_s)
        return vectors, load_s

    @post_route(router, "/embed", EmbedRequest)
    def embed(body: EmbedRequest) -> Response:
        started_at = time.monotonic()
        model = requested_model(pool, body.model)
        texts = prompts_of(model, "input", body.input, limits.TEXTS) if body.input else []
        vectors, load_s = vectors_of(model, body, texts, truncate=body.truncate is not False)
        return json_response(
            {
                "model": body.model or model.name,
                "embeddings": with_dimensions(vectors, body.dimensions or None),
                "total_duration": nanoseconds(time.monotonic() - started_at),
                "load_duration": nanoseconds(load_s),
                "prompt_eval_count": vectors.prompt_tokens,
            }
        )

    @post_route(router, "/embeddings", EmbeddingsRequest)
    def embeddings(body: EmbeddingsRequest) -> Response:
        texts = [body.prompt] if body.prompt else []
        vectors, _ = vectors_of(requested_model(pool, body.model), body, texts, normalize=False)
        return json_response({"embedding": vectors[0] if vectors else []})


def _add_descriptions(router: Router, pool: Pool) -> None:
    @post_route(router, "/show", ShowRequest)
    def show(body: ShowRequest) -> Response:
        body.note_unused()
        name = body.model_name
        infos = pool.infos()
        try:
            info = infos.get(matching_name(name or "", infos) or "") or pool.get(name).info()
        except ModelError as error:  # After a 404, `ollama run` pulls the model.
            raise UnknownModelError(f"{brief(name)} can't be read. {error}") from None
        return json_response(model_cards.show_card(info, body.system))

    @router.get("/tags")
    @router.head("/tags", include_in_schema=False)
    def tags() -> Response:
        models = [model_cards.tags_entry(name, info) for name, info in pool.infos().items() if info]
        return json_response({"models": models})

    @router.get("/ps")
    def running() -> Response:
        ready = [(status, pool.get(status["name"])) for status in pool.status() if status["state"] == "ready"]
        models = [model_cards.ps_entry(status, model.info(), seconds_until_unload(model)) for status, model in ready]
        return json_response({"models": models})

    @router.get("/version")
    @router.head("/version", include_in_schema=False)
    async def version() -> Response:
        return json_response({"version": _VERSION})


def _add_refusal(router: Router, path: str, advice: str) -> None:
    @router.post(path, include_in_schema=False)
    async def refuse() -> Response:
        raise HTTPException(404, f"llmrun leaves this route out. {advice}")


def _apply_keep_alive(pool: Pool, model: Model, keep_alive_s: float | None) -> None:
    """Sets how long the model stays loaded while it is idle, unless it is pinned.

    Zero unloads it this once and sets nothing, or `ollama stop` would have every later request load the model.
    """
    if keep_alive_s is None:
        return
    if any(each["pinned"] and each["name"] == model.name for each in pool.status()):
        return
    if keep_alive_s == 0:
        unload_when_idle(model)
    else:
        model.keep_alive(None if keep_alive_s < 0 else keep_alive_s)
