"""Says how llama-server words an error and ends a stream on its own routes."""

from llmrun.server.dialects import LlamaServerChatDialect
from llmrun.server.http import Json

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 503: "unavailable_error"}


class LlamaServerDialect(LlamaServerChatDialect):
    """Speaks llama-server's own API, in which an error's code is its status, and no event marks a stream's end."""

    stream_end = ""

    def error_body(self, message: str, status: int, code: str | None = None) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"error": {"code": status, "message": message, "type": kind}}
