"""Says how Ollama's API frames a stream and words an error."""

from llmrun import ContextOverflowError
from llmrun.server.dialects import Dialect
from llmrun.server.http import Json, encode_json


class OllamaDialect(Dialect):
    """Speaks Ollama's API, which streams one JSON object to a line, and whose errors are bare messages."""

    content_type = "application/x-ndjson"
    stream_end = ""

    def frame(self, event: Json) -> str:
        return f"{encode_json(event)}\n"

    def error_body(self, message: str, status: int, code: str | None = None) -> Json:
        # Ollama's CLI and other clients look for these words.
        return {"error": f"model not found. {message}" if code == "model_not_found" else message}

    def overflow_message(self, error: ContextOverflowError) -> str:
        return f"the input length exceeds the context length. {error}"


DIALECT = OllamaDialect()
