"""Implements `Model` for a model that a running server holds."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pydantic

from llmrun.chat.chat_request import CHAT_OPTIONS, FORMAT_OPTIONS
from llmrun.chat.messages import Conversation
from llmrun.config import checks
from llmrun.engine.protocol import Detokenize, Embed, Tokenize
from llmrun.errors import EngineError
from llmrun.outputs import Results
from llmrun.runtime.info import Info
from llmrun.runtime.inputs import seconds as checked_seconds
from llmrun.runtime.lifecycle.state_machine import CLOSED_MESSAGE
from llmrun.runtime.model import PAUSE_MODES, Model
from llmrun.runtime.remote import wire
from llmrun.runtime.remote.arguments import chat_arguments, options_as_json
from llmrun.runtime.remote.connection import PREFIX, Json, Server
from llmrun.runtime.remote.streams import RemoteOutput, RemoteRequest
from llmrun.runtime.stream import Stream
from llmrun.store.library import PathName
from llmrun.store.references import absolute_if_path
from llmrun.types.plans import DeviceMemory, Plan


class RemoteModel(Model):
    """Sends each call to the server, which makes it on its own Model. It keeps no connection between calls."""

    def __init__(self, server: Server, name: str, aliases: tuple[str, ...]) -> None:
        self.name = name
        self.aliases = aliases
        self.server = server
        self._requests: weakref.WeakSet[RemoteRequest] = weakref.WeakSet()
        self._is_closed = False

    @property
    def context(self) -> int:
        return int(self._call("context"))

    def info(self) -> Info:
        return wire.info_from(self._call("info"))

    def flush_cache(self, *, timeout: float | None = 0) -> None:
        self._call("flush_cache", timeout=checked_seconds(timeout))

    def empty_device_cache(self, *, timeout: float | None = 0) -> int:
        return int(self._call("empty_device_cache", timeout=checked_seconds(timeout)))

    def pause(self, mode: str = "in_place", *, empty_device_cache: bool = False) -> int:
        empties = checks.flag("empty_device_cache", empty_device_cache)
        return int(self._call("pause", mode=checks.one_of("mode", mode, PAUSE_MODES), empty_device_cache=empties))

    def resume(self) -> None:
        self._call("resume")

    def reload(
        self,
        model: PathName | None = None,
        *,
        lora: PathName | Iterable[PathName] | None = None,
        timeout: float | None = None,
        abort: bool = False,
    ) -> None:
        adapters = [lora] if isinstance(lora, str | os.PathLike) else lora
        self._call(
            "reload",
            model=None if model is None else _for_server("model", model),
            lora=None if adapters is None else [_for_server("lora", each) for each in checks.items("lora", adapters)],
            timeout=checked_seconds(timeout),
            abort=checks.flag("abort", abort),
        )

    def memory(self) -> dict[str, DeviceMemory]:
        return pydantic.TypeAdapter(dict[str, DeviceMemory]).validate_python(self._call("memory"))

    def load(self) -> Plan:
        return wire.plan_from(self._call("load"))

    def unload(self, *, timeout: float | None = 0) -> None:
        self._call("unload", timeout=checked_seconds(timeout))

    def keep_alive(self, seconds: float | None) -> None:
        self._call("keep_alive", seconds=checked_seconds(seconds, "seconds"))

    def status(self) -> dict[str, Any]:
        return dict(self._call("status"))

    def close(self) -> None:
        self._is_closed = True
        for request in list(self._requests):
            request.fail(EngineError("The model was closed before this request had finished."))

    def __repr__(self) -> str:
        return f"<llmrun.Model {self.name!r}, at {self.server.url}>"

    def _stream_chat(
        self, messages: Conversation, system: str | None, images: object, options: Mapping[str, Any]
    ) -> Stream:
        return self._start("stream", chat_arguments(messages, system, images, options, CHAT_OPTIONS), options)

    def _stream_completion(
        self, prompt: str | tuple[int, ...], suffix: str | None, options: Mapping[str, Any]
    ) -> Stream:
        arguments = {"prompt": prompt, "suffix": suffix, "options": options_as_json(options, FORMAT_OPTIONS)}
        return self._start("stream_completion", arguments, options)

    def _count_tokens(
        self, messages: Conversation, system: str | None, images: object, options: Mapping[str, Any]
    ) -> int:
        return int(self._post("count_tokens", chat_arguments(messages, system, images, options, CHAT_OPTIONS)))

    def _embed(self, command: Embed) -> Results:
        if command.query is None:
            answer = self._call("embed", texts=command.texts, normalize=command.normalize, truncate=command.truncate)
        else:
            answer = self._call("rerank", query=command.query, texts=command.texts, truncate=command.truncate)
        results = Results(answer["values"])
        results.prompt_tokens = answer["prompt_tokens"]
        return results

    def _tokenize(self, command: Tokenize) -> list[int]:
        return list(
            self._call(
                "tokenize", text=command.text, add_special=command.add_special, parse_special=command.parse_special
            )
        )

    def _detokenize(self, command: Detokenize) -> str:
        return str(self._call("detokenize", tokens=command.tokens))

    def _call(self, method: str, /, **arguments: object) -> Any:
        return self._post(method, {"arguments": arguments})

    def _post(self, method: str, body: Json) -> Any:
        self._check_open()
        return self.server.call(f"{PREFIX}/{method}", {"model": self.name, **body})["result"]

    def _start(self, method: str, body: Json, options: Mapping[str, Any]) -> Stream:
        self._check_open()

        def submit(sink: Callable[[Any], None]) -> Callable[[], None]:
            request = RemoteRequest(self.server, f"{PREFIX}/{method}", {"model": self.name, **body}, sink)
            self._requests.add(request)
            return request.stop

        return Stream(RemoteOutput(body["options"], options.get("schema")), submit, self)

    def _check_open(self) -> None:
        if self._is_closed:
            raise EngineError(CLOSED_MESSAGE)


def _for_server(name: str, reference: object) -> str:
    """Returns a path as an absolute one, since the server has a working folder of its own. A name stays as it is."""
    text = checks.c_text(name, os.fspath(reference) if isinstance(reference, os.PathLike) else reference)
    return absolute_if_path(text)
