"""Provides the routes of Anthropic's Messages API."""

from fastapi import Response

from llmrun import Pool
from llmrun.server.anthropic.replies import MessageFormat
from llmrun.server.anthropic.requests import MessagesRequest
from llmrun.server.chat_fields import chat_options_of
from llmrun.server.dialects import AnthropicDialect
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import json_response, post_route
from llmrun.server.reply_fields import reply_model_name
from llmrun.server.request_record import requested_model
from llmrun.server.routing import Router


def routes(pool: Pool) -> Router:
    router = Router("/v1/messages", AnthropicDialect())

    @post_route(router, "", MessagesRequest)
    def create(body: MessagesRequest) -> Response:
        model = requested_model(pool, body.model)
        stream = model.stream(body.conversation(), **body.options(model))
        format = MessageFormat(reply_model_name(model, body.model), stream)
        return GenerationResponse([stream], format, bool(body.stream), body.omits_reasoning)

    @post_route(router, "/count_tokens", MessagesRequest)
    def count(body: MessagesRequest) -> Response:
        model = requested_model(pool, body.model)
        options = chat_options_of(body.options(model))
        return json_response({"input_tokens": model.count_tokens(body.conversation(), **options)})

    return router
