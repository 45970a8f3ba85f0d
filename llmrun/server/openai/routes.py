"""Provides OpenAI's routes for writing text and listing models, and llama-server's that take the same bodies."""

import time

from fastapi import HTTPException, Response

from llmrun import Model, Pool
from llmrun.runtime.info import Info
from llmrun.runtime.local_model import render_chat
from llmrun.server.chat_fields import chat_options_of
from llmrun.server.dialects import LlamaServerChatDialect, ResponsesDialect
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Json, json_response, post_route
from llmrun.server.openai.replies import ChatFormat, CompletionFormat, ReplyOptions
from llmrun.server.openai.requests import ChatCompletionRequest, CompletionRequest, GenerationRequest
from llmrun.server.openai.responses_replies import ResponsesFormat
from llmrun.server.openai.responses_requests import ResponsesRequest
from llmrun.server.reply_fields import reply_model_name, timestamp
from llmrun.server.request_record import requested_model
from llmrun.server.routing import Router
from llmrun.store.client_names import matching_name

_LLAMA_SERVER_STATES = {"ready": "loaded", "unloaded": "unloaded", "stopped": "unloaded"}


def routes(pool: Pool) -> list[Router]:
    router = Router()
    responses_router = Router(dialect=ResponsesDialect())
    llama_server_router = Router(dialect=LlamaServerChatDialect())
    started_at = int(time.time())

    def chat(body: ChatCompletionRequest) -> Response:
        model = requested_model(pool, body.model)
        options = body.options(model)
        stream = model.stream(body.conversation(), **options)
        format = ChatFormat(_reply_options(model, body, options))
        return GenerationResponse([stream], format, bool(body.stream), body.omits_reasoning)

    post_route(router, "/v1/chat/completions", ChatCompletionRequest)(chat)
    post_route(llama_server_router, "/chat/completions", ChatCompletionRequest)(chat)

    @post_route(router, "/v1/chat/completions/input_tokens", ChatCompletionRequest, ["/chat/completions/input_tokens"])
    def count_chat(body: ChatCompletionRequest) -> Response:
        return _count_tokens(pool, body)

    @post_route(router, "/apply-template", ChatCompletionRequest)
    def apply_template(body: ChatCompletionRequest) -> Response:
        model = requested_model(pool, body.model)
        prompt = render_chat(model, body.conversation(), **chat_options_of(body.options(model)))
        return json_response({"prompt": prompt})

    @post_route(router, "/v1/completions", CompletionRequest)
    def complete(body: CompletionRequest) -> Response:
        options = body.options()
        model = requested_model(pool, body.model)
        prompts = body.prompts(model, options)
        streams = [model.stream_completion(prompt, **options) for prompt in prompts]
        echoes = []
        if body.echo:
            echoes = [each if isinstance(each, str) else model.detokenize(each) for each in prompts]
        format = CompletionFormat(_reply_options(model, body, options), echoes)
        return GenerationResponse(streams, format, is_streamed=bool(body.stream))

    @post_route(responses_router, "/v1/responses", ResponsesRequest, ["/responses"])
    def create(body: ResponsesRequest) -> Response:
        model = requested_model(pool, body.model)
        stream = model.stream(body.conversation(), **body.options(model))
        format = ResponsesFormat(body.echoed_fields() | {"model": reply_model_name(model, body.model)})
        return GenerationResponse([stream], format, bool(body.stream), body.omits_reasoning)

    @post_route(responses_router, "/v1/responses/input_tokens", ResponsesRequest, ["/responses/input_tokens"])
    def count_response(body: ResponsesRequest) -> Response:
        return _count_tokens(pool, body)

    @router.get("/v1/models")
    @router.get("/models", include_in_schema=False)
    def list_models() -> Response:
        return json_response(
            {"object": "list", "data": list(_model_cards(pool, started_at).values()), "has_more": False}
        )

    @router.get("/v1/models/{name:path}")
    def show_model(name: str) -> Response:
        cards = _model_cards(pool, started_at)
        match = matching_name(name, cards)
        if match is None:
            raise HTTPException(404, f"There is no model {name!r} here. There is: {', '.join(cards)}.")
        return json_response(cards[match])

    return [router, responses_router, llama_server_router]


def _count_tokens(pool: Pool, body: ChatCompletionRequest | ResponsesRequest) -> Response:
    model = requested_model(pool, body.model)
    count = model.count_tokens(body.conversation(), **chat_options_of(body.options(model)))
    return json_response({"object": "response.input_tokens", "input_tokens": count})


def _reply_options(model: Model, body: GenerationRequest, options: Json) -> ReplyOptions:
    return ReplyOptions(
        model_name=reply_model_name(model, body.model),
        choices_per_prompt=options.get("n", 1),
        logprobs=bool(options.get("logprobs") or options.get("top_logprobs")),
        include_usage=body.include_usage,
    )


def _model_cards(pool: Pool, created_at: int) -> dict[str, Json]:
    """Returns the entries of /v1/models by name, with the `aliases` and `status` that llama-server's clients read."""
    cards = {name: _model_card(name, info, created_at) for name, info in pool.infos().items()}
    for status in pool.status():
        names = [status["name"], *status["aliases"]]
        state = _LLAMA_SERVER_STATES.get(status["state"], "loading")
        for name in cards.keys() & names:
            cards[name] |= {"aliases": names, "status": {"value": state}}
    return cards


def _model_card(name: str, info: Info | None, created_at: int) -> Json:
    """Returns a model's entry in /v1/models. `info` is None for a model that is not on disk or can't be read."""
    card: Json = {"id": name, "object": "model", "created": created_at, "owned_by": "llmrun"}
    # Anthropic's clients read this route too.
    card |= {"type": "model", "display_name": name, "created_at": timestamp(created_at), "lifecycle": "active"}
    if info:
        # Each client has its own name for the context.
        card |= dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), info.context)
        card["meta"] = {"n_ctx": info.context, "n_ctx_train": info.trained_context}
        # The first is where llama-server's and OpenRouter's clients look, and the second where Anthropic's do.
        sees = "vision" in info.capabilities
        card["architecture"] = {"input_modalities": ["text", "image"] if sees else ["text"]}
        card["capabilities"] = {"image_input": {"supported": sees}}
    return card
