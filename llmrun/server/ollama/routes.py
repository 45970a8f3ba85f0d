"""Ollama's routes."""

import contextlib
import hashlib
import threading
import time

from fastapi import APIRouter, Response

from llmrun import ArgumentError, Error, Model, Pool
from llmrun.runtime.info import Info
from llmrun.server import limits
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Json, json_response, posted, timestamp
from llmrun.server.ollama.replies import NANOSECONDS, OllamaFormat
from llmrun.server.ollama.requests import EmbedRequest, GenerateRequest, OllamaChatRequest, ShowRequest
from llmrun.server.openai.embeddings import shortened
from llmrun.server.openai.requests import several
from llmrun.store.quants import named_quant

_VERSION = "0.12.11"  # of Ollama, which clients compare to find out what they may send


def routes(pool: Pool) -> APIRouter:
    router = APIRouter(prefix="/api")

    def keep(model: Model, seconds: float | None) -> None:
        """0 is for this once, or `ollama stop` would have every later request load the model."""
        if seconds is not None and not any(each["pinned"] and each["name"] == model.name for each in pool.status()):
            if seconds:
                model.keep_alive(None if seconds < 0 else seconds)
            else:
                threading.Thread(target=_unload_when_idle, args=[model], daemon=True).start()

    def write(body: OllamaChatRequest | GenerateRequest) -> Response:
        model, seconds, messages = pool.get(body.model or None), body.keep_alive_s, body.conversation()
        format, settings = (
            OllamaFormat(body.model or model.name, isinstance(body, OllamaChatRequest)),
            body.settings(model),
        )
        if not messages:  # which asks to load or to unload
            keep(model, seconds)
            if seconds != 0:
                model.load()
            return json_response(format.part() | {"done": True, "done_reason": "unload" if seconds == 0 else "load"})
        if isinstance(body, GenerateRequest) and body.raw:
            if body.system or body.images or body.think:
                raise ArgumentError("A raw prompt has no template, and so no system, images or think. Leave them out.")
            stream = model.stream_completion(body.prompt or "", **settings)
        else:
            tools = body.tools if isinstance(body, OllamaChatRequest) else None
            stream = model.stream(messages, tools=tools, reasoning=body.think, **settings)
        keep(model, seconds)
        return GenerationResponse([stream], format, body.stream is not False)

    posted(router, "/chat", OllamaChatRequest)(write)
    posted(router, "/generate", GenerateRequest)(write)

    @posted(router, "/embed", EmbedRequest)
    def embed(body: EmbedRequest) -> Response:
        model, started, seconds = pool.get(body.model or None), time.monotonic(), body.keep_alive_s
        body.settings(model)
        model.load()
        loaded, texts = time.monotonic(), several("input", body.input, limits.TEXTS) if body.input else []
        vectors = model.embed(texts, truncate=body.truncate is not False)
        keep(model, seconds)
        return json_response(
            {
                "model": body.model or model.name,
                "embeddings": shortened(vectors, body.dimensions),
                "total_duration": round((time.monotonic() - started) * NANOSECONDS),
                "load_duration": round((loaded - started) * NANOSECONDS),
                "prompt_eval_count": vectors.prompt_tokens,
            }
        )

    @posted(router, "/show", ShowRequest)
    def show(body: ShowRequest) -> Response:
        name = body.model or body.name
        info = pool.infos().get(name or "") or pool.get(name or None).info()
        # Clients take this for the room that they have, so it is not the length that the model was trained for.
        facts = {
            f"{info.architecture}.context_length": info.context,
            f"{info.architecture}.embedding_length": info.width,
        }
        return json_response(
            {
                "modelfile": "",
                "parameters": f"num_ctx {info.context}",
                "template": info.chat_template,
                "model_info": {"general.architecture": info.architecture, **facts},
                **_card(info),
            }
        )

    @router.get("/tags")
    def tags() -> Response:
        return json_response({"models": [_listed(name, info) for name, info in pool.infos().items() if info]})

    @router.get("/ps")
    def running() -> Response:
        models = []
        for status in (each for each in pool.status() if each["state"] == "ready"):
            info, devices = pool.get(status["name"]).info(), status["plan"]["devices"]
            sizes = [sum(each[f"{kind}_bytes"] for kind in ("weights", "kv", "compute")) for each in devices]
            held = {"size": sum(sizes), "size_vram": sum(sizes[1:]), "context_length": info.context}
            models.append(_listed(status["name"], info) | held)
        return json_response({"models": models})

    @router.get("/version")
    async def version() -> Response:
        return json_response({"version": _VERSION})

    return router


def _unload_when_idle(model: Model) -> None:
    while model.status()["requests"]:
        time.sleep(0.05)
    with contextlib.suppress(Error):  # another request has just come
        model.unload()


def _listed(name: str, info: Info) -> Json:
    digest = hashlib.sha256(ascii((info.path, info.file_bytes, info.modified_at)).encode()).hexdigest()
    return {"name": name, "model": name, "size": info.file_bytes, "digest": digest, **_card(info)}


def _card(info: Info) -> Json:
    family = {"family": info.architecture, "families": [info.architecture]}
    sizes = {"parameter_size": "", "quantization_level": named_quant(info.path.name)}
    return {
        "modified_at": timestamp(info.modified_at),
        "details": {"parent_model": "", "format": "gguf", **family, **sizes},
        "capabilities": list(info.capabilities),
    }
