"""Provides the routes of Anthropic's Messages API."""

from fastapi import Response

from llmrun import Pool
from llmrun.server.anthropic.replies import MessageFormat
from llmrun.server.anthropic.requests import CountRequest, MessagesRequest
from llmrun.server.dialects import AnthropicDialect
from llmrun.server.generation import GenerationResponse
from llmrun.server.http import Json, json_response, post_route
from llmrun.server.reply_fields import reply_model_name
from llmrun.server.routing import Router


def routes(pool: Pool) -> Router:
    router = Router("/v1/messages", AnthropicDialect())

    @post_route(router, "", MessagesRequest)
    def create(body: MessagesRequest) -> Response:
        model = pool.get(body.model or None)
        options: Json = {"stop": body.stop_sequences} | body.sampling_options() | body.chat_options(model)
        stream = model.stream(body.conversation(), **options)
        format = MessageFormat(reply_model_name(model, body.model), stream, body.omits_thinking)
        return GenerationResponse([stream], format, is_streamed=bool(body.stream))

    @post_route(router, "/count_tokens", CountRequest)
    def count(body: CountRequest) -> Response:
        model = pool.get(body.model or None)
        body.sampling_options()  # they change no count, but an unsupported field is still refused
        return json_response({"input_tokens": model.count_tokens(body.conversation(), **body.chat_options(model))})

    return router
