"""How each vendor's API frames a stream, and words an error."""

from llmrun import ArgumentError, ContextOverflowError, Error, UnknownModelError
from llmrun.server.http import Json, encode


class Dialect:
    """OpenAI's, which llmrun's own routes use too."""

    content_type = "text/event-stream; charset=utf-8"
    last_line = "data: [DONE]\n\n"

    def frame(self, event: Json) -> str:
        return f"data: {encode(event)}\n\n"

    def error(self, message: str, status: int, code: str | None = None) -> Json:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def overflow(self, error: ContextOverflowError) -> str:
        """Agents look for the vendor's words, to know that they should compact their history."""
        return str(error)

    def describe(self, error: Error) -> tuple[Json, int]:
        if isinstance(error, UnknownModelError):
            return self.error(str(error), 404, "model_not_found"), 404
        if isinstance(error, ContextOverflowError):
            return self.error(self.overflow(error), 400, "context_length_exceeded"), 400
        status = 400 if isinstance(error, ArgumentError) else 503
        return self.error(str(error), status), status


class Responses(Dialect):
    last_line = ""

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {encode(event)}\n\n"

    def overflow(self, error: ContextOverflowError) -> str:
        return f"Your input exceeds the context window of this model. {error}"


class Anthropic(Responses):
    def error(self, message: str, status: int, code: str | None = None) -> Json:
        kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
        kinds[429] = "rate_limit_error"
        kind = kinds.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def overflow(self, error: ContextOverflowError) -> str:
        return (
            f"prompt is too long: {error.prompt_tokens} tokens > {error.context - 1} maximum. Shorten it, or raise -c."
        )


class Ollama(Dialect):
    content_type = "application/x-ndjson"
    last_line = ""

    def frame(self, event: Json) -> str:
        return f"{encode(event)}\n"

    def error(self, message: str, status: int, code: str | None = None) -> Json:
        return {"error": message}

    def overflow(self, error: ContextOverflowError) -> str:
        return f"the input length exceeds the context length. {error}"


_BY_PATH = {"/v1/responses": Responses(), "/v1/messages": Anthropic(), "/api/": Ollama(), "": Dialect()}


def dialect_of(path: str) -> Dialect:
    return next(dialect for start, dialect in _BY_PATH.items() if path.startswith(start))
