"""OpenAI's routes."""

import time
from collections.abc import Sequence

from fastapi import APIRouter, HTTPException, Request, Response

from llmrun import Model
from llmrun.server.generation import GenerationResponse
from llmrun.server.openai_replies import ChatFormat, CompletionFormat
from llmrun.server.openai_requests import ChatRequest, CompletionRequest
from llmrun.server.wire import Json, json_response, read_body


def routes(model: Model, names: Sequence[str]) -> APIRouter:
    """The one model answers whatever name a request gives, and the reply says which it is."""
    router = APIRouter(prefix="/v1")
    cards = {name: {"id": name, "object": "model", "created": int(time.time()), "owned_by": "llmrun"} for name in names}

    def shape(body: ChatRequest | CompletionRequest, settings: Json) -> tuple[str, int, bool, bool]:
        name = body.model if body.model in cards else None
        logprobs = bool(settings.get("logprobs") or settings.get("top_logprobs"))
        return name or names[0], settings.get("n", 1), logprobs, body.include_usage

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        settings = body.settings()
        streams = [model.stream(body.messages, **settings)]
        return GenerationResponse(streams, ChatFormat(*shape(body, settings)), bool(body.stream))

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        settings = body.settings()
        streams = [model.stream_completion(prompt, **settings) for prompt in body.prompts()]
        return GenerationResponse(streams, CompletionFormat(*shape(body, settings)), bool(body.stream))

    @router.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @router.get("/models/{name:path}")
    async def show_model(name: str) -> Response:
        if name not in cards:
            raise HTTPException(404, f"There is no model {name!r} here. There is: {', '.join(cards)}.")
        return json_response(cards[name])

    return router
