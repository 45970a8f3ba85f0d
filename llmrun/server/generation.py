"""Sends the streams of one HTTP request, whole or as server-sent events, in whichever format it is given."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Protocol

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from llmrun import Chunk, Error, Reply, Stream
from llmrun.server.wire import Json, describe, encode, json_response, while_connected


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
        with contextlib.ExitStack() as cancel_all:
            for stream in self._streams:
                cancel_all.enter_context(stream)
            async with while_connected(Request(scope, receive), self._streams):
                try:
                    # The status line waits for this, so that a prompt that doesn't fit gets a 400, streamed or not.
                    for stream in self._streams:
                        await anext(stream.achunks(), None)
                    if self._streamed:
                        await self._send_events(send)
                        return
                    response = json_response(self._format.whole([await stream for stream in self._streams]))
                except Error as error:
                    response = json_response(*describe(error))
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        async def write(events: Iterable[Json], end: str = "") -> None:
            if body := "".join([f"data: {encode(event)}\n\n" for event in events]) + end:
                await send({"type": "http.response.body", "body": body.encode(), "more_body": not end})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(self._format.opening())
        try:
            for prompt, stream in enumerate(self._streams):
                async for chunks in stream._bursts():
                    await write(event for chunk in chunks for event in self._format.events(prompt, chunk))
            closing = self._format.closing([await stream for stream in self._streams])
        except Error as error:
            closing = [describe(error)[0]]
        await write(closing, "data: [DONE]\n\n")
