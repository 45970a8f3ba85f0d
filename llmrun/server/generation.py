"""Sends the replies to one HTTP request, whole or streamed, and cancels them if the client leaves or falls behind."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Sequence
from dataclasses import replace

from fastapi import Response
from starlette.types import Receive, Scope, Send

from llmrun import ArgumentError, Chunk, EngineError, Error, Reply, Stream
from llmrun.runtime.stream import output_of
from llmrun.server import limits
from llmrun.server.dialects import Dialect
from llmrun.server.http import Json, json_response, run_in_thread, until_client_leaves
from llmrun.server.reply_format import ReplyFormat
from llmrun.server.request_record import current

_KEEP_ALIVE_S = 2.5
_MAX_EVENTS_PER_WRITE = 256
_TOKENS_PER_YIELD = 256  # to the event loop
_SIZE_CHECK_INTERVAL_S = 1.0
_STALL_S = 1.0  # a client has stalled if one write takes longer


class GenerationResponse(Response):
    """Owns the streams of one request, one for each prompt, and runs on the event loop's thread.

    However the response ends, every stream has been cancelled or has finished by then.
    """

    def __init__(
        self, streams: Sequence[Stream], format: ReplyFormat, is_streamed: bool, omits_reasoning: bool = False
    ) -> None:
        super().__init__()
        self._streams = streams
        self._format = format
        self._is_streamed = is_streamed
        self._omits_reasoning = omits_reasoning
        self._record = current.get()
        self._record.runs_model = True
        self._tokens_read = 0  # with their top log probabilities
        self._tokens_at_last_yield = 0
        self._exceeded_limit = ""  # why the reply was stopped, as the end of a sentence

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect: Dialect = scope["dialect"]
        writer = _EventWriter(send, dialect, self._format)
        with contextlib.ExitStack() as stack:
            stack.callback(self._note_replies)
            for stream in self._streams:
                stack.enter_context(stream)
            stack.enter_context(_in_background(self._cancel_when_too_large(writer)))
            stack.enter_context(_in_background(self._cancel_when_client_leaves(receive)))
            if self._is_streamed:
                stack.enter_context(_in_background(writer.keep_alive()))
            try:
                # The status line waits for this, so that a prompt that doesn't fit gets a 400, streamed or not.
                for stream in self._streams:
                    await anext(stream.achunks(), None)
                if self._is_streamed:
                    await self._send_events(writer)
                    return
                replies = await self._replies()
                response = await run_in_thread(lambda: json_response(self._format.whole(replies)))
            except Error as error:
                error_body, status = dialect.describe(error)
                if writer.has_begun:
                    self._record.note_reason(str(error))
                    await writer.write(self._format.failure(error_body), is_last=True)
                    return
                response = json_response(error_body, status)
        await response(scope, receive, send)

    async def _cancel_when_client_leaves(self, receive: Receive) -> None:
        """Watches for a disconnection. A failed write would tell too late for a request that is still queued."""
        await until_client_leaves(receive)
        self._record.has_client_left = True
        self._cancel_streams()

    async def _cancel_when_too_large(self, writer: "_EventWriter") -> None:
        """Bounds a request's memory. The engine never waits for a reader, and a stream keeps all that it has made."""
        while not self._exceeded_limit:
            await asyncio.sleep(_SIZE_CHECK_INTERVAL_S)
            backlog = sum(each.backlog for each in self._streams)
            has_stalled = time.monotonic() - writer.writing_since > _STALL_S
            if self._tokens_read + backlog > limits.REPLY_TOKENS:
                self._exceeded_limit = (
                    f"has more than {limits.REPLY_TOKENS:,} tokens and log probabilities. Ask for fewer."
                )
            elif backlog > limits.BACKLOG_TOKENS and has_stalled:
                self._exceeded_limit = "was not read, and the client fell too far behind. Read it as it comes."
        self._cancel_streams()

    def _note_replies(self) -> None:
        """Notes what was read of each reply whose prompt was accepted, however it ended."""
        self._record.replies = [output_of(each).reply() for each in self._streams if each.prompt_tokens]

    def _cancel_streams(self) -> None:
        for stream in self._streams:
            stream.cancel()

    async def _chunks(self, stream: Stream) -> AsyncIterator[Chunk]:
        """Yields a stream's chunks and counts their tokens, until the stream ends or a limit is exceeded."""
        async for chunk in stream.achunks():
            if self._exceeded_limit:
                break
            if self._record.first_token_s is None and chunk.tokens:
                self._record.first_token_s = time.monotonic() - self._record.started_at
            self._tokens_read += 1 + sum(len(each.top) for each in chunk.logprobs)
            yield replace(chunk, reasoning="") if self._omits_reasoning else chunk
            # With a backlog nothing here ever waits, and other clients would get no turn.
            if self._tokens_read - self._tokens_at_last_yield > _TOKENS_PER_YIELD:
                self._tokens_at_last_yield = self._tokens_read
                await asyncio.sleep(0)

    async def _replies(self) -> list[Reply]:
        """Reads every stream to its end. Raises an Error if a reply was stopped in a way that the format can't say."""
        for stream in self._streams:
            async for _ in self._chunks(stream):
                pass
        if self._exceeded_limit:
            raise ArgumentError(f"The reply was stopped: it {self._exceeded_limit}")
        replies = [await stream for stream in self._streams]
        if not self._format.can_say_cancelled and any(each.finish_reason == "cancelled" for each in replies):
            raise EngineError("The reply was aborted by a pause or a reload. Send the request again.")
        return [_without_reasoning(each) for each in replies] if self._omits_reasoning else replies

    async def _send_events(self, writer: "_EventWriter") -> None:
        """Streams the replies, one prompt after another. Chunks that have arrived together go in one write."""
        await writer.write(self._format.opening())
        for prompt_index, stream in enumerate(self._streams):
            unsent: list[Json] = []
            try:
                async for chunk in self._chunks(stream):
                    unsent += self._format.events(prompt_index, chunk)
                    if not stream.backlog or len(unsent) >= _MAX_EVENTS_PER_WRITE:
                        await writer.write(unsent)
                        unsent = []
            except Error:
                await writer.write(unsent)
                raise
            await writer.write(unsent)
        await writer.write(self._format.closing(await self._replies()), is_last=True)


class _EventWriter:
    """Writes one streamed response, for the task that sends its events and the one that keeps it alive.

    The first write sends the status line. After that, an error can only be an event.
    """

    def __init__(self, send: Send, dialect: Dialect, format: ReplyFormat) -> None:
        self._send = send
        self._dialect = dialect
        self._format = format
        self._lock = asyncio.Lock()
        self._has_written_lately = False
        self._has_ended = False
        self.has_begun = False
        self.writing_since = math.inf  # when the write in progress began, if there is one

    async def write(self, events: Iterable[Json], is_last: bool = False) -> None:
        text = "".join(map(self._dialect.frame, events))
        if is_last:
            text += self._dialect.stream_end
        await self._write_text(text, is_last)

    async def keep_alive(self) -> None:
        """Writes a heartbeat whenever the stream has been silent for a while, until it is cancelled.

        Clients and proxies give up on silence, of which a failover, a pause or a long prompt has plenty.
        """
        await asyncio.sleep(_KEEP_ALIVE_S)  # the first heartbeat settles the status, so it waits twice as long
        while True:
            self._has_written_lately = False
            await asyncio.sleep(_KEEP_ALIVE_S)
            if not self._has_written_lately:
                event = self._format.heartbeat()
                await self._write_text(self._dialect.frame(event) if event else ": keep-alive\n\n")

    async def _write_text(self, text: str, is_last: bool = False) -> None:
        async with self._lock:
            if not self.has_begun:
                self.has_begun = True
                await self._send(self._dialect.stream_start())
            if (text or is_last) and not self._has_ended:
                self._has_written_lately = True
                self._has_ended = is_last
                self.writing_since = time.monotonic()
                await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
                self.writing_since = math.inf


def _without_reasoning(reply: Reply) -> Reply:
    return replace(reply, choices=tuple(replace(each, reasoning="") for each in reply.choices))


@contextlib.contextmanager
def _in_background(coroutine: Coroutine[object, object, None]) -> Iterator[None]:
    """Runs the coroutine as a task, and cancels it when the block ends."""
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
