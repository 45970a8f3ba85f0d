"""Sends the streams of one HTTP request, whole or streamed, in whichever format it is given."""

import asyncio
import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from llmrun import ArgumentError, Chunk, EngineError, Error, Reply, Stream
from llmrun.server import limits
from llmrun.server.dialects import Dialect, dialect_of
from llmrun.server.http import Json, blocking, json_response, while_connected

KEEP_ALIVE_S = 2.5
_BURST = 256
_STALL_S = 1.0


class Format(ABC):
    can_say_cancelled = False

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def events(self, prompt: int, chunk: Chunk) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self, replies: Sequence[Reply]) -> Iterable[Json]: ...

    def failure(self, body: Json) -> Iterable[Json]:
        """The last events of a stream that ends with this error."""
        return [body]

    def heartbeat(self) -> Json | None:
        """None is a comment line."""
        return None


class GenerationResponse(Response):
    def __init__(self, streams: Sequence[Stream], format: Format, streamed: bool) -> None:
        super().__init__()
        self._streams, self._format, self._streamed = streams, format, streamed
        self._taken, self._yielded_at, self._excess = 0, 0, ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = _Events(send, dialect := dialect_of(scope["path"]), self._format)
        with contextlib.ExitStack() as cancel_all:
            for stream in self._streams:
                cancel_all.enter_context(stream)
            cancel_all.callback(asyncio.create_task(self._watch_size(events)).cancel)
            async with while_connected(Request(scope, receive), self._streams), events.kept_alive(self._streamed):
                try:
                    # The status line waits for this, so that a prompt that doesn't fit gets a 400, streamed or not.
                    for stream in self._streams:
                        await anext(stream.achunks(), None)
                    if self._streamed:
                        await self._send_events(events)
                        return
                    replies = await self._replies()
                    response = await blocking(lambda: json_response(self._format.whole(replies)))
                except Error as error:
                    if events.has_begun:
                        await events.write(self._format.failure(dialect.describe(error)[0]), last=True)
                        return
                    response = json_response(*dialect.describe(error))
        await response(scope, receive, send)

    async def _watch_size(self, events: "_Events") -> None:
        """The engine never waits for a reader, and a request keeps all that it has made."""
        while not self._excess:
            await asyncio.sleep(_STALL_S)
            backlog = sum(each.backlog for each in self._streams)
            if self._taken + backlog > limits.REPLY:
                self._excess = f"has more than {limits.REPLY:,} tokens and log probabilities. Ask for fewer."
            elif backlog > limits.BACKLOG and time.monotonic() - events.writing_since > _STALL_S:
                self._excess = "was not read, and the client fell too far behind. Read it as it comes."
        for stream in self._streams:
            stream.cancel()

    async def _chunks(self, stream: Stream) -> AsyncIterator[Chunk]:
        async for chunk in stream.achunks():
            if self._excess:
                break
            self._taken += 1 + sum(len(each.top) for each in chunk.logprobs)
            yield chunk
            if self._taken - self._yielded_at > _BURST:  # with a backlog, nothing else gives other clients a turn
                self._yielded_at = self._taken
                await asyncio.sleep(0)

    async def _replies(self) -> list[Reply]:
        for stream in self._streams:
            async for _ in self._chunks(stream):
                pass
        if self._excess:
            raise ArgumentError(f"The reply was stopped: it {self._excess}")
        replies = [await stream for stream in self._streams]
        if not self._format.can_say_cancelled and any(each.finish_reason == "cancelled" for each in replies):
            raise EngineError("The reply was aborted by a pause or a reload. Send the request again.")
        return replies

    async def _send_events(self, events: "_Events") -> None:
        await events.write(self._format.opening())
        for prompt, stream in enumerate(self._streams):
            burst: list[Json] = []  # what has arrived together goes in one write
            try:
                async for chunk in self._chunks(stream):
                    burst += self._format.events(prompt, chunk)
                    if not stream.backlog or len(burst) >= _BURST:
                        await events.write(burst)
                        burst = []
            except Error:
                await events.write(burst)
                raise
            await events.write(burst)
        await events.write(self._format.closing(await self._replies()), last=True)


class _Events:
    def __init__(self, send: Send, dialect: Dialect, format: Format) -> None:
        self._dialect, self._format, self._send, self._turn = dialect, format, send, asyncio.Lock()
        self.has_begun = self._has_written = self._has_ended = False
        self.writing_since = math.inf

    async def write(self, events: Iterable[Json], last: bool = False) -> None:
        await self._write("".join(map(self._dialect.frame, events)) + self._dialect.last_line * last, last)

    @contextlib.asynccontextmanager
    async def kept_alive(self, wanted: bool) -> AsyncIterator[None]:
        """Clients and proxies give up on silence, of which a failover, a pause or a long prompt has plenty."""

        async def beat() -> None:
            await asyncio.sleep(KEEP_ALIVE_S)  # so a status line waits twice as long
            while wanted:
                self._has_written = False
                await asyncio.sleep(KEEP_ALIVE_S)
                if not self._has_written:
                    event = self._format.heartbeat()
                    await self._write(self._dialect.frame(event) if event else ": keep-alive\n\n")

        beats = asyncio.create_task(beat())
        try:
            yield
        finally:
            beats.cancel()

    async def _write(self, body: str, last: bool = False) -> None:
        async with self._turn:
            if not self.has_begun:
                self.has_begun = True
                headers = [(b"content-type", self._dialect.content_type.encode()), (b"cache-control", b"no-cache")]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            if (body or last) and not self._has_ended:
                self._has_written, self._has_ended, self.writing_since = True, last, time.monotonic()
                await self._send({"type": "http.response.body", "body": body.encode(), "more_body": not last})
                self.writing_since = math.inf
