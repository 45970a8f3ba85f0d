"""Reads a server's reply on a thread, and hands it to a `Stream`."""

import contextlib
import logging
import threading
from collections.abc import Callable
from dataclasses import replace

import pydantic

from llmrun.engine.protocol import Failed
from llmrun.errors import Error
from llmrun.outputs import Chunk, Reply, Timings, Usage
from llmrun.runtime.output_processor import choice_of
from llmrun.runtime.remote.connection import Exchange, Json, Server
from llmrun.runtime.remote.wire import StreamEvent, WholeReply

_SILENCE_S = 60  # a server sends a heartbeat every few seconds

_log = logging.getLogger("llmrun")


class RemoteOutput:
    """Collects the events of one reply, as the `Output` of its Stream."""

    def __init__(self, settings: Json, schema: object) -> None:
        self.choices: int = settings.get("n", 1)
        self.top_logprobs: int = settings.get("top_logprobs", 0)
        self.prompt_tokens = 0
        self.seed: int = settings.get("seed", 0)
        self._schema = schema
        self._chunks: list[Chunk] = []
        self._whole: WholeReply | None = None

    @property
    def is_finished(self) -> bool:
        return self._whole is not None

    def take(self, event: StreamEvent) -> Chunk | None:
        if event.opening:
            self.prompt_tokens = event.opening.prompt_tokens
            self.seed = event.opening.seed
            return Chunk(0, "")
        if event.chunk:
            self._chunks.append(event.chunk)
        self._whole = event.reply
        return event.chunk

    def reply(self) -> Reply:
        """Returns the server's reply, or after a cancellation what has arrived of it."""
        choices = tuple(choice_of([each for each in self._chunks if each.index == at]) for at in range(self.choices))
        if whole := self._whole:
            pairs = zip(whole.choices, choices, strict=True)
            choices = tuple(replace(sent, logprobs=read.logprobs) for sent, read in pairs)
            return Reply(choices, whole.usage, whole.timings, whole.seed, whole.prompt_logprobs, self._schema)
        usage = Usage(self.prompt_tokens, sum(len(choice.tokens) for choice in choices), cached_tokens=0)
        return Reply(choices, usage, Timings(0, 0, 0, 0), self.seed, _schema=self._schema)


class RemoteRequest:
    """Owns the thread that sends one request and passes its events to `sink`. Any thread may stop it."""

    def __init__(self, server: Server, path: str, body: Json, sink: Callable[[StreamEvent | Failed], None]) -> None:
        self._server = server
        self._exchange = Exchange(server, _SILENCE_S)
        self._sink = sink
        self._is_stopped = False
        threading.Thread(target=self._read, args=(path, body), name="llmrun_request", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        self._exchange.interrupt()

    def fail(self, error: Error) -> None:
        """Ends the request with an error, unless it has ended."""
        if not self._is_stopped:
            self.stop()
            self._sink(Failed(error))

    def _read(self, path: str, body: Json) -> None:
        try:
            with contextlib.closing(self._exchange.events(path, body)) as events:
                for event in map(StreamEvent.model_validate, events):
                    if event.notice:
                        _log.warning("%s", event.notice)
                    else:
                        self._sink(event)
                    if event.reply:
                        self._is_stopped = True
                        return
        except Error as error:
            self.fail(error)
        except pydantic.ValidationError:
            self.fail(self._server.not_llmrun())
