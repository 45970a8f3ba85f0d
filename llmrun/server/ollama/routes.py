"""Provides Ollama's routes, and applies the `keep_alive` of their requests."""

import time

from fastapi import APIRouter, Response

from llmrun import ArgumentError, Model, Pool
from llmrun.runtime.model import unload_when_idle
from llmrun.server import limits
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import json_response, post_route
from llmrun.server.ollama import model_cards
from llmrun.server.ollama.replies import OllamaFormat, nanoseconds
from llmrun.server.ollama.requests import EmbedRequest, GenerateRequest, OllamaChatRequest, ShowRequest
from llmrun.server.reply_fields import with_dimensions
from llmrun.server.request_fields import as_batch

_VERSION = "0.12.11"  # of Ollama, which clients compare to find out what they may send


def routes(pool: Pool) -> APIRouter:
    router = APIRouter(prefix="/api")

    def write(body: OllamaChatRequest | GenerateRequest) -> Response:
        model = pool.get(body.model or None)
        keep_alive_s = body.keep_alive_s
        messages = body.conversation()
        format = OllamaFormat(body.model or model.name, is_chat=isinstance(body, OllamaChatRequest))
        keywords = body.keywords(model)
        if not messages:  # which asks to load or to unload
            _apply_keep_alive(pool, model, keep_alive_s)
            if keep_alive_s == 0:
                return json_response(format.without_reply("unload"))
            model.load()
            return json_response(format.without_reply("load"))
        if isinstance(body, GenerateRequest) and body.raw:
            if body.system or body.images or body.think:
                raise ArgumentError("A raw prompt has no template, and so no system, images or think. Leave them out.")
            stream = model.stream_completion(body.prompt or "", **keywords)
        else:
            tools = body.tools if isinstance(body, OllamaChatRequest) else None
            stream = model.stream(messages, tools=tools, reasoning=body.think, **keywords)
        _apply_keep_alive(pool, model, keep_alive_s)
        return GenerationResponse([stream], format, is_streamed=body.stream is not False)

    post_route(router, "/chat", OllamaChatRequest)(write)
    post_route(router, "/generate", GenerateRequest)(write)

    @post_route(router, "/embed", EmbedRequest)
    def embed(body: EmbedRequest) -> Response:
        model = pool.get(body.model or None)
        started_at = time.monotonic()
        keep_alive_s = body.keep_alive_s
        body.keywords(model)  # they change no embedding, but an unsupported field is still refused
        model.load()
        load_s = time.monotonic() - started_at
        texts = as_batch("input", body.input, limits.TEXTS) if body.input else []
        vectors = model.embed(texts, truncate=body.truncate is not False)
        _apply_keep_alive(pool, model, keep_alive_s)
        return json_response(
            {
                "model": body.model or model.name,
                "embeddings": with_dimensions(vectors, body.dimensions),
                "total_duration": nanoseconds(time.monotonic() - started_at),
                "load_duration": nanoseconds(load_s),
                "prompt_eval_count": vectors.prompt_tokens,
            }
        )

    @post_route(router, "/show", ShowRequest)
    def show(body: ShowRequest) -> Response:
        name = body.model or body.name
        info = pool.infos().get(name or "") or pool.get(name or None).info()
        return json_response(model_cards.show_card(info))

    @router.get("/tags")
    def tags() -> Response:
        models = [model_cards.tags_entry(name, info) for name, info in pool.infos().items() if info]
        return json_response({"models": models})

    @router.get("/ps")
    def running() -> Response:
        ready = [each for each in pool.status() if each["state"] == "ready"]
        models = [model_cards.ps_entry(status, pool.get(status["name"]).info()) for status in ready]
        return json_response({"models": models})

    @router.get("/version")
    async def version() -> Response:
        return json_response({"version": _VERSION})

    return router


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
