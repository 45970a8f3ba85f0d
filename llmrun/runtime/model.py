"""Defines `Model`, the user's handle on one model. `local_model.py` and `remote/model.py` implement it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

from llmrun.chat.chat_request import CHAT_OPTIONS
from llmrun.chat.images.parts import ImageSource
from llmrun.chat.messages import Conversation
from llmrun.config import checks
from llmrun.config.counterparts import check_keywords
from llmrun.engine.protocol import Detokenize, Embed, Tokenize
from llmrun.errors import ArgumentError
from llmrun.outputs import Reply, Results, Value
from llmrun.runtime import inputs
from llmrun.runtime.batch import replies_to
from llmrun.runtime.info import Info
from llmrun.runtime.keywords import ChatKeywords, CompletionKeywords, PromptKeywords, SchemaOf
from llmrun.runtime.stream import Stream
from llmrun.store.library import PathName
from llmrun.types.plans import DeviceMemory, Plan

PAUSE_MODES = ("in_place", "retract", "abort")


class Model(ABC):
    """Made by `llmrun.load`, `llmrun.connect` or a Pool. Safe from several threads, whose requests share each step.

    `stream` and `stream_completion` never wait for the engine, so coroutines use those.
    """

    name: str
    aliases: tuple[str, ...]

    @property
    @abstractmethod
    def context(self) -> int:
        """The most tokens that one request's prompt and reply can have together."""

    @abstractmethod
    def info(self) -> Info:
        """Describes the model, and loads nothing."""

    def chat(
        self,
        messages: Conversation,
        *,
        system: str | None = None,
        images: Iterable[ImageSource] | None = None,
        schema: "SchemaOf[Value] | None" = None,
        **options: Unpack[ChatKeywords],
    ) -> Reply[Value]:
        """Answers one user message, or a list of messages with `role` and `content`.

        `images` are paths, files' bytes or Pillow images, which go before the text of the user's last message.
        `schema` is a JSON Schema or any type that pydantic takes, and the reply's `value` is then of that type.
        """
        return self.stream(messages, system=system, images=images, schema=schema, **options).reply()

    def stream(
        self,
        messages: Conversation,
        *,
        system: str | None = None,
        images: Iterable[ImageSource] | None = None,
        schema: "SchemaOf[Value] | None" = None,
        **options: Unpack[ChatKeywords],
    ) -> Stream[Value]:
        """Starts what `chat` does, and returns a Stream of the reply as it is written."""
        return self._stream_chat(messages, system, images, {**options, "schema": schema})

    def chat_many(
        self,
        prompts: Iterable[Conversation],
        *,
        system: str | None = None,
        schema: "SchemaOf[Value] | None" = None,
        **options: Unpack[ChatKeywords],
    ) -> list[Reply[Value]]:
        """Returns what `chat` does for each prompt, in their order. They are computed together, with a progress bar.

        A prompt that is refused doesn't stop the others. The first error is then raised, with the finished replies as
        its `replies`.
        """
        shared = {**options, "schema": schema}
        return replies_to(
            checks.items("prompts", prompts),
            shared,
            lambda prompt, own: self._stream_chat(prompt, system, None, own),
            self.info().parallel,
        )

    def complete(
        self,
        prompt: str | Iterable[int],
        *,
        suffix: str | None = None,
        schema: "SchemaOf[Value] | None" = None,
        **options: Unpack[CompletionKeywords],
    ) -> Reply[Value]:
        """Continues a text, or exactly these tokens, without the chat template.

        With a `suffix`, even an empty one, it writes what belongs between the two texts, using the model's FIM tokens.
        """
        return self.stream_completion(prompt, suffix=suffix, schema=schema, **options).reply()

    def stream_completion(
        self,
        prompt: str | Iterable[int],
        *,
        suffix: str | None = None,
        schema: "SchemaOf[Value] | None" = None,
        **options: Unpack[CompletionKeywords],
    ) -> Stream[Value]:
        """Starts what `complete` does, and returns a Stream of the reply as it is written."""
        checked = checks.text("prompt", prompt) if isinstance(prompt, str) else inputs.token_ids("prompt", prompt)
        if suffix is not None:
            suffix = checks.text("suffix", suffix)
            if not isinstance(checked, str):
                raise ArgumentError("A prompt of token ids can't have a suffix. Give the prompt as text.")
        return self._stream_completion(checked, suffix, {**options, "schema": schema})

    def embed(
        self, texts: str | Iterable[str | Iterable[int]], *, normalize: bool = True, truncate: bool = False
    ) -> Results:
        """Returns a list with a vector for each text or list of token ids, pooled as the model says."""
        return self._embed(inputs.embed_command(texts, None, truncate, normalize))

    def rerank(self, query: str, texts: str | Iterable[str], *, truncate: bool = False) -> Results:
        """Returns a list with a score for each text, in their order. A higher one is a better match."""
        return self._embed(inputs.embed_command(texts, checks.text("query", query), truncate, False))

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """Returns a text's token ids.

        `add_special` adds BOS and EOS where the model does. `parse_special` reads control tokens in the text.
        """
        add_special = checks.flag("add_special", add_special)
        parse_special = checks.flag("parse_special", parse_special)
        return self._tokenize(Tokenize(checks.text("text", text), add_special, parse_special))

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Returns the text of these token ids."""
        return self._detokenize(Detokenize(inputs.token_ids("tokens", tokens)))

    def count_tokens(
        self,
        messages: Conversation,
        *,
        system: str | None = None,
        images: Iterable[ImageSource] | None = None,
        schema: "SchemaOf[Any] | None" = None,
        **options: Unpack[PromptKeywords],
    ) -> int:
        """Returns the length of the prompt that `chat` would make. It takes `chat`'s options, but for the settings."""
        check_keywords("option of count_tokens", options, CHAT_OPTIONS)
        return self._count_tokens(messages, system, images, {**options, "schema": schema})

    @abstractmethod
    def flush_cache(self, *, timeout: float | None = 0) -> None:
        """Forgets every cached prefix, those on disk too, and keeps the memory.

        It waits up to `timeout` seconds for open requests, or without limit for None, and then raises BusyError.
        New requests wait meanwhile. The same goes for the other controls that have a timeout.
        """

    @abstractmethod
    def empty_device_cache(self, *, timeout: float | None = 0) -> int:
        """Frees the KV pool and the compute buffers until the next request, and returns their bytes."""

    @abstractmethod
    def pause(self, mode: str = "in_place", *, empty_device_cache: bool = False) -> int:
        """Holds generation after the present step, and returns the bytes freed.

        With "retract", the cache may then be flushed. With "abort", open requests end as "cancelled".
        """

    @abstractmethod
    def resume(self) -> None:
        """Ends a pause. If the cache's memory can't be had back, it raises and the requests stay paused."""

    @abstractmethod
    def reload(
        self,
        model: PathName | None = None,
        *,
        lora: PathName | Iterable[PathName] | None = None,
        timeout: float | None = None,
        abort: bool = False,
    ) -> None:
        """Reads the weights again, or another model's, under the same name. `lora=[]` drops the adapters.

        Open requests first finish on the old weights, unless they are paused or `abort` ends them. If the new
        ones can't be loaded, it raises and the old ones go on serving.
        """

    @abstractmethod
    def memory(self) -> dict[str, DeviceMemory]:
        """Returns the memory in use and available, by device. It is empty while the model is not loaded."""

    @abstractmethod
    def load(self) -> Plan:
        """Waits until the model is loaded, as any request would, and returns its plan."""

    @abstractmethod
    def unload(self, *, timeout: float | None = 0) -> None:
        """Frees all the model's memory until the next request."""

    @abstractmethod
    def keep_alive(self, seconds: float | None) -> None:
        """Sets `idle_unload` anew. None is for ever."""

    @abstractmethod
    def status(self) -> dict[str, Any]:
        """Returns this model's entry in the server's /status."""

    @abstractmethod
    def close(self) -> None:
        """Ends the engine, which frees its memory here and on workers. Open requests fail.

        A server's model stays loaded, and only this handle's requests end.
        """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _stream_chat(
        self, messages: Conversation, system: str | None, images: object, options: Mapping[str, Any]
    ) -> Stream: ...

    @abstractmethod
    def _stream_completion(
        self, prompt: str | tuple[int, ...], suffix: str | None, options: Mapping[str, Any]
    ) -> Stream: ...

    @abstractmethod
    def _count_tokens(
        self, messages: Conversation, system: str | None, images: object, options: Mapping[str, Any]
    ) -> int: ...

    @abstractmethod
    def _embed(self, command: Embed) -> Results: ...

    @abstractmethod
    def _tokenize(self, command: Tokenize) -> list[int]: ...

    @abstractmethod
    def _detokenize(self, command: Detokenize) -> str: ...
