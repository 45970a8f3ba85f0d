"""Translates Ollama's requests into the Python API's arguments. Go's client writes an unset field as null or empty."""

import re
from typing import Any

from llmrun import ArgumentError, Model, Stream
from llmrun.config.checks import brief
from llmrun.server import openapi
from llmrun.server.http import Body, Items, Json
from llmrun.server.ignored_fields import note_ignored
from llmrun.server.ollama.messages import chat_messages, chat_tools, messages_in
from llmrun.server.ollama.options import TEMPLATE_FIELDS, duration_s, keywords_of
from llmrun.server.request_fields import ANY_OBJECT, Unsupported, supported_fields

_UNSUPPORTED: Unsupported = {"_debug_render_only": (False,)}
_PLAIN_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")  # with which clients asked for `raw` before there was one


class NamingRequest(Body):
    """Holds the body of /api/delete. Older clients, and Ollama's own CLI, say `name` for `model`."""

    model: str | None = None
    name: str | None = None

    @property
    def model_name(self) -> str | None:
        return self.model or self.name or None


class ShowRequest(NamingRequest):
    """Holds the body of /api/show. Ollama's CLI sends what its user has set, of which only `system` is shown."""

    system: str | None = None
    template: str | None = None
    options: dict[str, Any] | None = None
    verbose: bool | None = None

    def note_unused(self) -> None:
        _note_if_set(template=self.template, options=self.options, verbose=self.verbose)


class PullRequest(NamingRequest):
    """Holds the body of /api/pull. Ollama has stopped reading the last three fields, which its client still sends."""

    stream: bool | None = None
    insecure: bool | None = None
    username: str | None = None
    password: str | None = None


class ModelRequest(Body):
    """Holds what every request that runs a model has."""

    model: str | None = None
    options: dict[str, Any] | None = None
    keep_alive: float | str | None = None

    @property
    def keep_alive_s(self) -> float | None:
        """Returns how long the model should stay loaded, which is negative for ever, or None if that is not said."""
        if isinstance(self.keep_alive, str):
            return duration_s(self.keep_alive) if self.keep_alive else None
        return self.keep_alive

    def keywords(self, model: Model) -> Json:
        """Returns the keywords for the Python API. Raises ArgumentError for a field that llmrun doesn't support."""
        return keywords_of(self.options, model.info().context)


class EmbedRequest(ModelRequest):
    """Holds the body of /api/embed. A text that is too long is cut unless `truncate` is false."""

    input: str | Items[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = None


class EmbeddingsRequest(ModelRequest):
    """Holds the body of /api/embeddings, the older route for one text."""

    prompt: str | None = None


class _GenerationRequest(ModelRequest, extra="allow"):
    """Holds what /api/chat and /api/generate share. Both stream unless `stream` is false."""

    stream: bool | None = None
    format: str | dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    truncate: bool | None = None
    shift: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_budget: int | None = None

    def keywords(self, model: Model) -> Json:
        supported_fields(self.model_extra, (), unsupported=_UNSUPPORTED)
        _note_if_set(truncate=self.truncate, shift=self.shift)  # llmrun drops nothing from a prompt or a reply
        own = {name: getattr(self, name) for name in ("logprobs", "top_logprobs", *TEMPLATE_FIELDS)}
        own |= {"schema": self._schema(), "reasoning": None if self.think == "" else self.think}
        return super().keywords(model) | {name: value for name, value in own.items() if value is not None}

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

    @property
    def is_empty(self) -> bool:
        """Whether it only loads or unloads the model."""
        return not self.messages

    def start(self, model: Model) -> Stream:
        """Starts the reply. Without a format, it continues a last message of the assistant's that has no calls."""
        keywords = self.keywords(model)
        messages = chat_messages(self.messages or ())
        last = messages[-1] if len(messages) > 1 else {}
        if last.get("role") == "assistant" and not last.get("tool_calls") and "schema" not in keywords:
            keywords["continue_final_message"] = True
        return model.stream(messages, tools=chat_tools(self.tools), **keywords)


class GenerateRequest(_GenerationRequest):
    """Holds the body of /api/generate. Its prompt goes through the chat template unless it is raw or has a suffix."""

    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: Items[int] | None = None
    images: list[Any] | None = None
    raw: bool | None = None

    @property
    def is_empty(self) -> bool:
        """Whether it only loads or unloads the model."""
        return not (self.prompt or self.suffix or self.images)

    def conversation(self) -> list[Json] | None:
        """Returns the messages of `context`, and then the prompt. It is None if the chat template is not used."""
        if self.raw or self.suffix or self.template:
            return None
        messages = messages_in(self.context or ())
        if self.system:
            messages = [{"role": "system", "content": self.system}, *(m for m in messages if m["role"] != "system")]
        return [*messages, *chat_messages([{"role": "user", "content": self.prompt, "images": self.images}])]

    def start(self, model: Model) -> Stream:
        """Starts the reply."""
        keywords = self.keywords(model)
        if messages := self.conversation():
            return model.stream(messages, **keywords)
        if self.template and not _PLAIN_TEMPLATE.fullmatch(self.template):
            raise ArgumentError(
                "template is in Go's language, which llmrun doesn't run. Leave it out, send the whole prompt with "
                '"raw": true, or start llmrun with --chat-template-file.'
            )
        if self.context or self.images or (self.raw and self.system):
            raise ArgumentError("A prompt that is raw or has a suffix can't have a system, a context or images.")
        # As in Ollama, `raw` wins over a suffix, and what only a chat template would read has no effect.
        for_template = {name: keywords.pop(name, None) for name in TEMPLATE_FIELDS}
        think = keywords.pop("reasoning", None)
        _note_if_set(think=think, system=self.system, suffix=self.raw and self.suffix, **for_template)
        return model.stream_completion(self.prompt or "", suffix=None if self.raw else self.suffix or None, **keywords)


def _note_if_set(**fields: object) -> None:
    for name, value in fields.items():
        if value:
            note_ignored(name)
