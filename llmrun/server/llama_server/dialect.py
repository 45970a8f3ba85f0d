"""Says how llama-server words an error and ends a stream on its own routes."""

from llmrun import ContextOverflowError, Error
from llmrun.server.dialects import Dialect
from llmrun.server.http import Json

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 503: "unavailable_error"}


class LlamaServerDialect(Dialect):
    """Speaks llama-server's own API, in which an error's code is its status, and no event marks a stream's end."""

    stream_end = ""

    def error_body(self, message: str, status: int, code: str | None = None) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"error": {"code": status, "message": message, "type": kind}}

    def overflow_message(self, error: ContextOverflowError) -> str:
        return f"The request exceeds the available context size. {error}"

    def describe(self, error: Error) -> tuple[Json, int]:
        body, status = super().describe(error)
        if isinstance(error, ContextOverflowError):
            sizes = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
            body["error"] |= {"type": "exceed_context_size_error", **sizes}
        return body, status
