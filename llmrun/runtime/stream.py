"""A request in flight."""

import copy
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Self

from llmrun.engine.protocol import Accepted, Event, Failed, Step
from llmrun.errors import ArgumentError, Error
from llmrun.outputs import Chunk, Reply
from llmrun.runtime.lifecycle.request_state import Sink
from llmrun.runtime.mailbox import Mailbox
from llmrun.runtime.output_processor import OutputProcessor


class Stream:
    """Iterate it, with `for` or `async for`, for pieces of text. `reply()` or `await` gives the whole Reply.

    The request runs from the start, whether or not it is read. It stops at `cancel()`, at the end of a `with` block,
    when a wait for it is interrupted, and when the Stream is dropped. One reader at a time; any thread may cancel.
    """

    def __init__(self, record: OutputProcessor, submit: Callable[[Sink], Callable[[], None]], model: object) -> None:
        self._model = model  # keeps it alive
        self._record = record
        self._unfinished = record.choices
        self._error: Error | None = None
        self._mailbox: Mailbox[Event | None] = Mailbox()
        # The sink holds no reference to the Stream, so that dropping that cancels the request.
        self._stop_work = weakref.finalize(self, submit(self._mailbox.put))

    @property
    def prompt_tokens(self) -> int:
        """From the first chunk on."""
        return self._record.prompt_tokens

    @property
    def backlog(self) -> int:
        """The tokens that wait to be read, each with its `top_logprobs`."""
        return self._mailbox.waiting * (1 + self._record.top_logprobs)

    def cancel(self) -> None:
        """Stops the work within a step. The reply keeps what was made, with the finish reason "cancelled"."""
        self._stop_work()
        self._mailbox.put(None)

    def reply(self) -> Reply:
        """Waits for the end."""
        while self._next_chunk():
            pass
        return self._record.reply()

    def chunks(self) -> Iterator[Chunk]:
        """Text, reasoning, tool calls, log probabilities and finish reasons of all `n` choices.

        The first is empty, and says that the prompt was accepted.
        """
        return iter(self._next_chunk, None)

    async def achunks(self) -> AsyncIterator[Chunk]:
        """`chunks`, for `async for`."""
        while chunk := await self._next_chunk_async():
            yield chunk

    def __iter__(self) -> Self:
        return self._single_choice()

    def __aiter__(self) -> Self:
        return self._single_choice()

    def __next__(self) -> str:
        while chunk := self._next_chunk():
            if chunk.text:
                return chunk.text
        raise StopIteration

    async def __anext__(self) -> str:
        while chunk := await self._next_chunk_async():
            if chunk.text:
                return chunk.text
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, Reply]:
        async def whole() -> Reply:
            while await self._next_chunk_async():
                pass
            return self._record.reply()

        return whole().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def _single_choice(self) -> Self:
        if self._record.choices > 1:
            raise ArgumentError(f"The text of {self._record.choices} choices can't be one stream. Iterate chunks().")
        return self

    def _next_chunk(self) -> Chunk | None:
        try:
            return self._absorb(self._mailbox.get()) if self._is_open() else None
        except BaseException:
            self.cancel()
            raise

    async def _next_chunk_async(self) -> Chunk | None:
        try:
            return self._absorb(await self._mailbox.get_async()) if self._is_open() else None
        except BaseException:
            self.cancel()
            raise

    def _is_open(self) -> bool:
        if self._error:
            raise copy.copy(self._error)  # an engine's death fails many requests, and each needs its own traceback
        return self._unfinished > 0

    def _absorb(self, event: Event | None) -> Chunk | None:
        if isinstance(event, Step):
            self._unfinished -= bool(event.finish)
            return self._record.add(event)
        if isinstance(event, Accepted):
            self._record.prompt_tokens = event.prompt_tokens
            return Chunk(0, "")
        self._unfinished = 0
        self._error = event.error if isinstance(event, Failed) else None
        self._is_open()
        return None
