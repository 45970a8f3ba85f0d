"""Defines `Stream`, through which a caller reads a request while it runs."""

import copy
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Self

from llmrun.chat.output_parser import Outline
from llmrun.engine.protocol import Accepted, Event, Failed, Step
from llmrun.errors import ArgumentError, Error
from llmrun.outputs import Chunk, Reply
from llmrun.runtime.lifecycle.messages import Sink
from llmrun.runtime.mailbox import Mailbox
from llmrun.runtime.output_processor import OutputProcessor


class Stream:
    """Iterate it, with `for` or `async for`, for pieces of text. `reply()` or `await` gives the whole Reply.

    The request runs from the start, whether or not it is read. It stops at `cancel()`, at the end of a `with` block,
    when a wait for it is interrupted, and when the Stream is dropped. One reader at a time; any thread may cancel.
    """

    def __init__(self, output: OutputProcessor, submit: Callable[[Sink], Callable[[], None]], model: object) -> None:
        self._model = model  # keeps it alive
        self._output = output
        self._unfinished = output.choices
        self._error: Error | None = None
        self._mailbox: Mailbox[Event | Outline | None] = Mailbox()  # None wakes the reader of a cancelled stream
        # The sink holds no reference to the Stream, so that dropping that cancels the request.
        self._stop_work = weakref.finalize(self, submit(self._mailbox.put))

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt, which is known from the first chunk on."""
        return self._output.prompt_tokens

    @property
    def backlog(self) -> int:
        """The tokens that wait to be read, each with its `top_logprobs`."""
        return self._mailbox.waiting * (1 + self._output.top_logprobs)

    def cancel(self) -> None:
        """Stops the work within a step. The reply keeps what was made, with the finish reason "cancelled"."""
        self._stop_work()
        self._mailbox.put(None)

    def reply(self) -> Reply:
        """Waits for the end, and returns the whole Reply."""
        while self._next_chunk():
            pass
        return self._output.reply()

    def chunks(self) -> Iterator[Chunk]:
        """Yields the text, reasoning, tool calls, log probabilities and finish reasons of all `n` choices.

        The first is empty, and says that the prompt was accepted.
        """
        return iter(self._next_chunk, None)

    async def achunks(self) -> AsyncIterator[Chunk]:
        """Yields what `chunks` does, for `async for`."""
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
            return self._output.reply()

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
        if self._output.choices > 1:
            raise ArgumentError(f"The text of {self._output.choices} choices can't be one stream. Iterate chunks().")
        return self

    def _next_chunk(self) -> Chunk | None:
        """Waits for the next chunk. Returns None at the end, and raises the request's error if it has failed."""
        try:
            while self._is_open():
                if chunk := self._chunk_of(self._mailbox.get()):
                    return chunk
        except BaseException:
            self.cancel()
            raise
        return None

    async def _next_chunk_async(self) -> Chunk | None:
        try:
            while self._is_open():
                if chunk := self._chunk_of(await self._mailbox.get_async()):
                    return chunk
        except BaseException:
            self.cancel()
            raise
        return None

    def _is_open(self) -> bool:
        if self._error:
            raise copy.copy(self._error)  # an engine's death fails many requests, and each needs its own traceback
        return self._unfinished > 0

    def _chunk_of(self, event: Event | Outline | None) -> Chunk | None:
        """Takes note of an event, and returns the chunk that it makes, if any."""
        if isinstance(event, Step):
            if event.finish:
                self._unfinished -= 1
            return self._output.add(event)
        if isinstance(event, Accepted):
            self._output.prompt_tokens = event.prompt_tokens
            return Chunk(0, "")
        if isinstance(event, Outline):
            self._output.outline = event
        elif isinstance(event, Failed):
            self._error = event.error
        else:
            self._unfinished = 0
        return None
