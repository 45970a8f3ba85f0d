"""Translates Ollama's requests into the Python API's arguments."""

import re
from typing import Any

from llmrun import ArgumentError, Model
from llmrun.config.checks import INT32_MAX, brief, integer
from llmrun.config.sampling_params import SETTINGS
from llmrun.server import openapi
from llmrun.server.http import Body, Items, Json
from llmrun.server.request_fields import ANY_OBJECT, Unsupported, supported_fields

_UNSUPPORTED_FIELDS: Unsupported = {"suffix": ("",), "template": ("",), "context": ([],), "shift": (False,)}
_UNSUPPORTED_OPTIONS: Unsupported = {
    **dict.fromkeys(("tfs_z", "typical_p", "n"), (1,)),
    **dict.fromkeys(("numa", "low_vram", "logits_all", "vocab_only", "use_mlock", "embedding_only"), (False,)),
    **dict.fromkeys(("mirostat", "num_thread", "main_gpu"), (0,)),
    **dict.fromkeys(("use_mmap", "f16_kv", "penalize_newline"), (True,)),
    **dict.fromkeys(("num_batch", "prompt_logprobs", "max_tokens"), ()),
    "num_gpu": (-1,),
}
# These tune Mirostat and the truncation of a prompt, neither of which ever happens.
_IGNORED_OPTIONS = ("mirostat_tau", "mirostat_eta", "num_keep")
_UNLIMITED_PREDICTIONS = (-1, -2)  # Ollama's "infinite" and "fill the context"
_RENAMED_MESSAGE_KEYS = {"thinking": "reasoning_content", "tool_name": "name"}
_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)")
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


class _ModelRequest(Body, extra="allow"):
    """Holds what every request that runs a model has. The undeclared fields are checked by `keywords`."""

    model: str | None = None
    options: dict[str, Any] | None = None
    keep_alive: float | str | None = None

    @property
    def keep_alive_s(self) -> float | None:
        """Returns how long the model should stay loaded, which is negative for ever, or None if that is not said."""
        if isinstance(self.keep_alive, str):
            return _duration_s(self.keep_alive)
        return self.keep_alive

    def keywords(self, model: Model) -> Json:
        """Returns the keywords for the Python API. Raises ArgumentError for a field that llmrun doesn't support."""
        supported_fields(self.model_extra, type(self).model_fields, unsupported=_UNSUPPORTED_FIELDS)
        known_options = [*SETTINGS, "num_predict", "num_ctx"]
        given = supported_fields(self.options, known_options, _IGNORED_OPTIONS, _UNSUPPORTED_OPTIONS)
        num_ctx = integer("num_ctx", given.pop("num_ctx", 0), 0)
        if num_ctx and num_ctx > model.context:  # a smaller one changes nothing
            raise ArgumentError(
                f"num_ctx is {num_ctx}, but this model's context is {model.context}, which all requests share. Lower "
                f"num_ctx, or restart llmrun with -c {num_ctx} if the model was trained for that."
            )
        num_predict = given.pop("num_predict", None)
        return given | {"max_tokens": INT32_MAX if num_predict in _UNLIMITED_PREDICTIONS else num_predict}


class _GenerationRequest(_ModelRequest):
    """Holds what /api/chat and /api/generate share. Both stream unless `stream` is false."""

    stream: bool | None = None
    format: str | dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def keywords(self, model: Model) -> Json:
        own = {"schema": self._schema(), "logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        return own | super().keywords(model)

    def _schema(self) -> object:
        if self.format == "json":
            return ANY_OBJECT
        if self.format == "":
            return None
        if isinstance(self.format, str):
            raise ArgumentError(f'format must be "json" or a JSON Schema, not {brief(self.format)}.')
        return self.format


class OllamaChatRequest(_GenerationRequest):
    """Holds the body of /api/chat."""

    openapi_fields = {"messages": openapi.MESSAGES}  # noqa: RUF012 (the base declares it a ClassVar)

    messages: Items[dict[str, Any]] | None = None
    tools: list[Any] | None = None

    def conversation(self) -> list[Json]:
        """Returns the chat messages. There are none if the request only loads or unloads the model."""
        return [_chat_message(each) for each in self.messages or ()]


class GenerateRequest(_GenerationRequest):
    """Holds the body of /api/generate. Its prompt goes through the chat template unless it is `raw`."""

    prompt: str | None = None
    system: str | None = None
    images: list[Any] | None = None
    raw: bool | None = None

    def conversation(self) -> list[Json]:
        """Returns the prompt as chat messages. There are none if the request only loads or unloads the model."""
        if not self.prompt and not self.images:
            return []
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, _chat_message({"role": "user", "content": self.prompt, "images": self.images})]


class EmbedRequest(_ModelRequest):
    """Holds the body of /api/embed. A text that is too long is cut unless `truncate` is false."""

    input: str | Items[str] = ""
    truncate: bool | None = None
    dimensions: int | None = None


class ShowRequest(Body):
    """Holds the body of /api/show. Older clients say `name` for `model`."""

    model: str | None = None
    name: str | None = None
    verbose: bool | None = None


def _duration_s(text: str) -> float:
    """Parses one of Go's durations, such as 1h30m, or a number of seconds."""
    unsigned = text.removeprefix("-")
    if unsigned[-1:].isdigit():
        unsigned += "s"
    if not unsigned or _DURATION_PART.sub("", unsigned):
        raise ArgumentError(f"keep_alive must be seconds or a duration such as 10m, not {brief(text)}.")
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _DURATION_PART.findall(unsigned))
    return -seconds if text.startswith("-") else seconds


def _chat_message(message: Json) -> Json:
    """Returns a message in OpenAI's form. Its images become one empty part, for the Python API to refuse or mark."""
    renamed = {_RENAMED_MESSAGE_KEYS.get(key, key): value for key, value in message.items() if key != "images"}
    images = [{"type": "image"}] if message.get("images") else []
    return renamed | {"content": [*images, {"type": "text", "text": message.get("content") or ""}]}
