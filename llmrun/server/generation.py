"""Sends the streams of one HTTP request, whole or as server-sent events, in whichever format it is given."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Protocol

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from llmrun import Chunk, Error, Reply, Stream
from llmrun.server.wire import Json, describe, encode, json_response, while_connected

KEEP_ALIVE_S = 2.5


class Format(Protocol):
    def whole(self, replies: Sequence[Reply]) -> Json: ...
    def opening(self) -> Iterable[Json]: ...
    def events(self, prompt: int, chunk: Chunk) -> Iterable[Json]: ...
    def closing(self, replies: Sequence[Reply]) -> Iterable[Json]: ...


class GenerationResponse(Response):
    def __init__(self, streams: Sequence[Stream], format: Format, streamed: bool) -> None:
        super().__init__()
        self._streams, self._format, self._streamed = streams, format, streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = _Events(send)
        with contextlib.ExitStack() as cancel_all:
            for stream in self._streams:
                cancel_all.enter_context(stream)
            async with while_connected(Request(scope, receive), self._streams), events.kept_alive(self._streamed):
                try:
                    # The status line waits for this, so that a prompt that doesn't fit gets a 400, streamed or not.
                    for stream in self._streams:
                        await anext(stream.achunks(), None)
                    if self._streamed:
                        await self._send_events(events)
                        return
                    response = json_response(self._format.whole([await stream for stream in self._streams]))
                except Error as error:
                    if events.has_begun:
                        await events.write([describe(error)[0]], last=True)
                        return
                    response = json_response(*describe(error))
        await response(scope, receive, send)

    async def _send_events(self, events: "_Events") -> None:
        await events.write(self._format.opening())
        for prompt, stream in enumerate(self._streams):
            async for chunks in stream._bursts():
                await events.write(event for chunk in chunks for event in self._format.events(prompt, chunk))
        await events.write(self._format.closing([await stream for stream in self._streams]), last=True)


class _Events:
    def __init__(self, send: Send) -> None:
        self._send, self._turn = send, asyncio.Lock()
        self.has_begun = self._has_written = self._has_ended = False

    async def write(self, events: Iterable[Json], last: bool = False) -> None:
        await self._write("".join([f"data: {encode(event)}\n\n" for event in events]) + "data: [DONE]\n\n" * last, last)

    @contextlib.asynccontextmanager
    async def kept_alive(self, wanted: bool) -> AsyncIterator[None]:
        """Clients and proxies give up on silence, of which a failover, a pause or a long prompt has plenty."""

        async def beat() -> None:
            await asyncio.sleep(KEEP_ALIVE_S)  # so a status line waits twice as long
            while wanted:
                self._has_written = False
                await asyncio.sleep(KEEP_ALIVE_S)
                if not self._has_written:
                    await self._write(": keep-alive\n\n")

        beats = asyncio.create_task(beat())
        try:
            yield
        finally:
            beats.cancel()

    async def _write(self, body: str, last: bool = False) -> None:
        async with self._turn:
            if not self.has_begun:
                self.has_begun = True
                headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            if body and not self._has_ended:
                self._has_written, self._has_ended = True, last
                await self._send({"type": "http.response.body", "body": body.encode(), "more_body": not last})
