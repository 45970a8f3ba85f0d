"""OpenAI's routes for chat, completions and models."""

import time

from fastapi import APIRouter, HTTPException, Response

from llmrun import Model, Pool
from llmrun.runtime.info import Info
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Json, json_response, name_for, posted, timestamp
from llmrun.server.openai.replies import ChatFormat, CompletionFormat
from llmrun.server.openai.requests import ChatCompletionRequest, CompletionRequest


def routes(pool: Pool) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    def card(name: str, info: Info | None) -> Json:
        """Anthropic's clients read this route too. Each other client has its own name for the context."""
        ours = {"id": name, "object": "model", "created": started, "owned_by": "llmrun"}
        ours |= {"type": "model", "display_name": name, "created_at": timestamp(started), "lifecycle": "active"}
        if not info:
            return ours
        context = dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), info.context)
        return ours | context | {"meta": {"n_ctx": info.context, "n_ctx_train": info.trained_context}}

    def shape(
        model: Model, body: ChatCompletionRequest | CompletionRequest, options: Json
    ) -> tuple[str, int, bool, bool]:
        logprobs = bool(options.get("logprobs") or options.get("top_logprobs"))
        return name_for(model, body.model), options.get("n", 1), logprobs, body.include_usage

    @posted(router, "/chat/completions", ChatCompletionRequest)
    def chat(body: ChatCompletionRequest) -> Response:
        options, model = body.options(), pool.get(body.model or None)
        streams = [model.stream(body.messages, **options)]
        return GenerationResponse(streams, ChatFormat(*shape(model, body, options)), bool(body.stream))

    @posted(router, "/completions", CompletionRequest)
    def complete(body: CompletionRequest) -> Response:
        options, model, prompts = body.options(), pool.get(body.model or None), body.prompts()
        streams = [model.stream_completion(prompt, **options) for prompt in prompts]
        format = CompletionFormat(*shape(model, body, options))
        format.echoes = [each if isinstance(each, str) else model.detokenize(each) for each in prompts if body.echo]
        return GenerationResponse(streams, format, bool(body.stream))

    @router.get("/models")
    def list_models() -> Response:
        cards = [card(*each) for each in pool.infos().items()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @router.get("/models/{name:path}")
    def show_model(name: str) -> Response:
        if name not in (infos := pool.infos()):
            raise HTTPException(404, f"There is no model {name!r} here. There is: {', '.join(infos)}.")
        return json_response(card(name, infos[name]))

    return router
