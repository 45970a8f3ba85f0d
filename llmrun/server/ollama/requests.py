"""The bodies of Ollama's requests."""

import re
from typing import Any

from llmrun import ArgumentError, Model
from llmrun.config.checks import INT32_MAX, brief, integer
from llmrun.config.sampling_params import SETTINGS
from llmrun.server import openapi
from llmrun.server.http import Body, Items, Json
from llmrun.server.request_fields import ANY_OBJECT, Neutral, honoured

_NEUTRAL_OPTIONS: Neutral = {
    **dict.fromkeys(("tfs_z", "typical_p", "n"), (1,)),
    **dict.fromkeys(("numa", "low_vram", "logits_all", "vocab_only", "use_mlock", "embedding_only"), (False,)),
    **dict.fromkeys(("mirostat", "num_thread", "main_gpu"), (0,)),
    **dict.fromkeys(("use_mmap", "f16_kv", "penalize_newline"), (True,)),
    **dict.fromkeys(("num_batch", "prompt_logprobs", "max_tokens"), ()),
    "num_gpu": (-1,),
}
_IDLE_OPTIONS = ("mirostat_tau", "mirostat_eta", "num_keep")  # of Mirostat and of truncation, which never happen
_NEUTRAL: Neutral = {**dict.fromkeys(("suffix", "template"), ("",)), "context": ([],), "shift": (False,)}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)")
_UNITS_S = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


class _Request(Body, extra="allow"):
    model: str | None = None
    options: dict[str, Any] | None = None
    keep_alive: float | str | None = None

    @property
    def keep_alive_s(self) -> float | None:
        """Negative for ever. A text is one of Go's durations, or seconds."""
        if not isinstance(text := self.keep_alive, str):
            return text
        digits = text.removeprefix("-")
        digits += "s" * digits[-1:].isdigit()
        if not digits or _DURATION.sub("", digits):
            raise ArgumentError(f"keep_alive must be seconds or a duration such as 10m, not {brief(text)}.")
        seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _DURATION.findall(digits))
        return -seconds if text.startswith("-") else seconds

    def settings(self, model: Model) -> Json:
        honoured(self.model_extra, type(self).model_fields, (), _NEUTRAL)
        given = honoured(self.options, [*SETTINGS, "num_predict", "num_ctx"], _IDLE_OPTIONS, _NEUTRAL_OPTIONS)
        if (wanted := integer("num_ctx", given.pop("num_ctx", 0), 0)) and wanted > model.context:
            raise ArgumentError(
                f"num_ctx is {wanted}, but this model's context is {model.context}, which all requests share. Lower "
                f"num_ctx, or restart llmrun with -c {wanted} if the model was trained for that."
            )
        limit = given.pop("num_predict", None)
        return given | {"max_tokens": INT32_MAX if limit in (-1, -2) else limit}


class _Generation(_Request):
    stream: bool | None = None
    format: str | dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def settings(self, model: Model) -> Json:
        if isinstance(self.format, str) and self.format not in ("", "json"):
            raise ArgumentError(f'format must be "json" or a JSON Schema, not {brief(self.format)}.')
        schema = ANY_OBJECT if self.format == "json" else None if self.format == "" else self.format
        return {"schema": schema, "logprobs": self.logprobs, "top_logprobs": self.top_logprobs} | super().settings(
            model
        )


class OllamaChatRequest(_Generation):
    described = {"messages": openapi.MESSAGES}  # noqa: RUF012

    messages: Items[dict[str, Any]] | None = None
    tools: list[Any] | None = None

    def conversation(self) -> list[Json]:
        return list(map(_message, self.messages or ()))


class GenerateRequest(_Generation):
    prompt: str | None = None
    system: str | None = None
    images: list[Any] | None = None
    raw: bool | None = None

    def conversation(self) -> list[Json]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        user = _message({"role": "user", "content": self.prompt, "images": self.images})
        return [*system, user] if self.prompt or self.images else []


class EmbedRequest(_Request):
    input: str | Items[str] = ""
    truncate: bool | None = None
    dimensions: int | None = None


class ShowRequest(Body):
    model: str | None = None
    name: str | None = None
    verbose: bool | None = None


def _message(message: Json) -> Json:
    names = {"thinking": "reasoning_content", "tool_name": "name"}
    renamed = {names.get(key, key): value for key, value in message.items() if key != "images"}
    images = [{"type": "image"}] if message.get("images") else []
    return renamed | {"content": [*images, {"type": "text", "text": message.get("content") or ""}]}
