"""Says how each vendor's API frames a stream and words an error.

A dialect belongs to a `Router`, so that a request that is refused before its route runs still gets an error that its
client can read.
"""

from llmrun import ArgumentError, ContextOverflowError, Error, UnknownModelError
from llmrun.server.http import Json, encode_json

_OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Dialect:
    """Speaks OpenAI's dialect, which llmrun's own routes use too. Others override what differs. None keeps state."""

    content_type = "text/event-stream; charset=utf-8"  # of a stream
    stream_end = "data: [DONE]\n\n"

    def stream_start(self) -> Json:
        """Returns the ASGI message that sends a stream's status line and headers."""
        headers = [(b"content-type", self.content_type.encode()), (b"cache-control", b"no-cache")]
        return {"type": "http.response.start", "status": 200, "headers": headers}

    def frame(self, event: Json) -> str:
        """Returns one event as it is written to a stream."""
        return f"data: {encode_json(event)}\n\n"

    def error_body(self, message: str, status: int, code: str | None = None) -> Json:
        kind = _OPENAI_ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def overflow_message(self, error: ContextOverflowError) -> str:
        """Says in the vendor's words that a prompt is too long. Agents look for those, and then compact a history."""
        return str(error)

    def describe(self, error: Error) -> tuple[Json, int]:
        """Returns the body and the status with which to report an error of the Python API."""
        if isinstance(error, UnknownModelError):
            return self.error_body(str(error), 404, "model_not_found"), 404
        if isinstance(error, ContextOverflowError):
            return self.error_body(self.overflow_message(error), 400, "context_length_exceeded"), 400
        status = 400 if isinstance(error, ArgumentError) else 503
        return self.error_body(str(error), status), status


class LlamaServerChatDialect(Dialect):
    """Speaks OpenAI's dialect as llama-server does, which has a type of its own for a prompt that doesn't fit."""

    def overflow_message(self, error: ContextOverflowError) -> str:
        return f"The request exceeds the available context size. {error}"

    def describe(self, error: Error) -> tuple[Json, int]:
        body, status = super().describe(error)
        if isinstance(error, ContextOverflowError):
            sizes = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
            body["error"] |= {"type": "exceed_context_size_error", **sizes}
        return body, status


class EmbeddingsDialect(Dialect):
    """Speaks OpenAI's dialect, with the words at which llama-server's clients split a text and send it again."""

    def overflow_message(self, error: ContextOverflowError) -> str:
        return f"{error} As it is, the input is too large to process."


class _NamedEventsDialect(Dialect):
    """Streams server-sent events that are named for their type. The last event's type marks the end."""

    stream_end = ""

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {encode_json(event)}\n\n"


class ResponsesDialect(_NamedEventsDialect):
    """Speaks OpenAI's Responses API, whose errors have the shape of its other APIs."""

    def overflow_message(self, error: ContextOverflowError) -> str:
        return f"Your input exceeds the context window of this model. {error}"


class AnthropicDialect(_NamedEventsDialect):
    """Speaks Anthropic's Messages API, whose errors have a type and no code."""

    def error_body(self, message: str, status: int, code: str | None = None) -> Json:
        kind = _ANTHROPIC_ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def overflow_message(self, error: ContextOverflowError) -> str:
        return (
            f"prompt is too long: {error.prompt_tokens} tokens > {error.context - 1} maximum. Shorten it, or raise -c."
        )


DEFAULT_DIALECT = Dialect()
