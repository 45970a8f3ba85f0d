"""Provides OpenAI's routes for chat completions, completions, Responses and models."""

import time

from fastapi import HTTPException, Response

from llmrun import Model, Pool
from llmrun.runtime.info import Info
from llmrun.server.chat_fields import known_messages
from llmrun.server.dialects import ResponsesDialect
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Json, json_response, post_route
from llmrun.server.openai.replies import ChatFormat, CompletionFormat, ReplyOptions
from llmrun.server.openai.requests import ChatCompletionRequest, CompletionRequest, GenerationRequest
from llmrun.server.openai.responses_replies import ResponsesFormat
from llmrun.server.openai.responses_requests import ResponsesRequest
from llmrun.server.reply_fields import reply_model_name, timestamp
from llmrun.server.routing import Router


def routes(pool: Pool) -> list[Router]:
    router = Router()
    responses_router = Router(dialect=ResponsesDialect())
    started_at = int(time.time())

    @post_route(router, "/v1/chat/completions", ChatCompletionRequest, ["/chat/completions"])
    def chat(body: ChatCompletionRequest) -> Response:
        options = body.options()
        model = pool.get(body.model or None)
        stream = model.stream(known_messages(body.messages), **options)
        format = ChatFormat(_reply_options(model, body, options))
        return GenerationResponse([stream], format, is_streamed=bool(body.stream))

    @post_route(router, "/v1/completions", CompletionRequest)
    def complete(body: CompletionRequest) -> Response:
        options = body.options()
        model = pool.get(body.model or None)
        prompts = body.prompts()
        streams = [model.stream_completion(prompt, **options) for prompt in prompts]
        echoes = []
        if body.echo:
            echoes = [each if isinstance(each, str) else model.detokenize(each) for each in prompts]
        format = CompletionFormat(_reply_options(model, body, options), echoes)
        return GenerationResponse(streams, format, is_streamed=bool(body.stream))

    @post_route(responses_router, "/v1/responses", ResponsesRequest, ["/responses"])
    def create(body: ResponsesRequest) -> Response:
        model = pool.get(body.model or None)
        stream = model.stream(body.conversation(), **body.options())
        format = ResponsesFormat(body.echoed_fields() | {"model": reply_model_name(model, body.model)})
        return GenerationResponse([stream], format, is_streamed=bool(body.stream))

    @router.get("/v1/models")
    @router.get("/models", include_in_schema=False)
    def list_models() -> Response:
        cards = [_model_card(name, info, started_at) for name, info in pool.infos().items()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @router.get("/v1/models/{name:path}")
    def show_model(name: str) -> Response:
        infos = pool.infos()
        if name not in infos:
            raise HTTPException(404, f"There is no model {name!r} here. There is: {', '.join(infos)}.")
        return json_response(_model_card(name, infos[name], started_at))

    return [router, responses_router]


def _reply_options(model: Model, body: GenerationRequest, options: Json) -> ReplyOptions:
    return ReplyOptions(
        model_name=reply_model_name(model, body.model),
        choices_per_prompt=options.get("n", 1),
        logprobs=bool(options.get("logprobs") or options.get("top_logprobs")),
        include_usage=body.include_usage,
    )


def _model_card(name: str, info: Info | None, created_at: int) -> Json:
    """Returns a model's entry in /v1/models. `info` is None for a model that is not on disk or can't be read."""
    card: Json = {"id": name, "object": "model", "created": created_at, "owned_by": "llmrun"}
    # Anthropic's clients read this route too.
    card |= {"type": "model", "display_name": name, "created_at": timestamp(created_at), "lifecycle": "active"}
    if info:
        # Each client has its own name for the context.
        card |= dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), info.context)
        card["meta"] = {"n_ctx": info.context, "n_ctx_train": info.trained_context}
    return card
