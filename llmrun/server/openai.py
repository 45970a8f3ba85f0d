"""OpenAI's routes."""

import time

from fastapi import APIRouter, HTTPException, Request, Response

from llmrun import Model, Pool
from llmrun.server.generation import GenerationResponse
from llmrun.server.openai_replies import ChatFormat, CompletionFormat
from llmrun.server.openai_requests import ChatRequest, CompletionRequest
from llmrun.server.wire import Json, blocking, json_response, read_body


def routes(pool: Pool) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "llmrun"}

    def shape(model: Model, body: ChatRequest | CompletionRequest, settings: Json) -> tuple[str, int, bool, bool]:
        name = body.model if body.model and body.model in model.aliases else model.name
        logprobs = bool(settings.get("logprobs") or settings.get("top_logprobs"))
        return name, settings.get("n", 1), logprobs, body.include_usage

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        settings, model = body.settings(), await blocking(lambda: pool.get(body.model or None))
        streams = [model.stream(body.messages, **settings)]
        return GenerationResponse(streams, ChatFormat(*shape(model, body, settings)), bool(body.stream))

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        settings, model = body.settings(), await blocking(lambda: pool.get(body.model or None))
        streams = [model.stream_completion(prompt, **settings) for prompt in body.prompts()]
        return GenerationResponse(streams, CompletionFormat(*shape(model, body, settings)), bool(body.stream))

    @router.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(card, await blocking(pool.names)))})

    @router.get("/models/{name:path}")
    async def show_model(name: str) -> Response:
        if name not in (names := await blocking(pool.names)):
            raise HTTPException(404, f"There is no model {name!r} here. There is: {', '.join(names)}.")
        return json_response(card(name))

    return router
