"""The bodies of OpenAI's requests. Sampling settings pass through by name, to be checked by the Python API."""

from typing import Any

import pydantic

from llmrun import ArgumentError
from llmrun.checks import INT32_MAX, brief, known_names
from llmrun.sampling import MAX_CHOICES, MAX_TOP_LOGPROBS, SETTINGS
from llmrun.server.wire import Body, Json

# They change nothing in a reply.
_METADATA = frozenset(
    ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
)
# What llmrun doesn't do, with the values that ask for nothing. Many clients send those by default.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "reasoning_effort": (),
    "modalities": (["text"],),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "grammar": ("",),
    "json_schema": (),
    "typical_p": (1,),
    "mirostat": (0,),
    "xtc_probability": (0,),
}
_MAX_TOKENS = ("max_tokens", "max_completion_tokens", "n_predict")


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding against eavesdroppers on OpenAI's own network


class _Generation(Body, extra="allow"):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def settings(self) -> Json:
        given = {k: v for k, v in (self.model_extra or {}).items() if v is not None and k not in _METADATA}
        for name, neutral in _UNSUPPORTED.items():
            if name in given and (value := given.pop(name)) not in neutral:
                raise ArgumentError(f"llmrun doesn't support {name} (got {brief(value)}). Leave it out.")
        limits = {name: given.pop(name) for name in _MAX_TOKENS if name in given}
        limit = next(iter(limits.values()), None)
        if any(other != limit for other in limits.values()):
            raise ArgumentError(f"The limits {brief(limits)} disagree. Give one.")
        known_names("known field", given, SETTINGS)
        return {**given, "max_tokens": INT32_MAX if limit == -1 else limit}  # llama-server's "no limit"


class ChatRequest(_Generation):
    messages: list[Any]


class CompletionRequest(_Generation):
    prompt: Any
    logprobs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    def prompts(self) -> list[Any]:
        """A prompt is a text or a list of token ids, and there may be a list of either."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        if several and len(self.prompt) > MAX_CHOICES:
            raise ArgumentError(f"prompt lists {len(self.prompt)} prompts. Send {MAX_CHOICES} at most in one request.")
        return self.prompt if several else [self.prompt]

    def settings(self) -> Json:
        logprobs = {} if self.logprobs is None else {"logprobs": True, "top_logprobs": self.logprobs}
        return super().settings() | logprobs
