"""Defines `Stream`, through which a caller reads a request while it runs."""

import copy
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Generic, Protocol, Self

from llmrun.engine.protocol import Failed
from llmrun.errors import ArgumentError, Error
from llmrun.outputs import Chunk, Reply, Value
from llmrun.runtime.mailbox import Mailbox

Submit = Callable[[Callable[[Any], None]], Callable[[], None]]
"""Starts a request whose events go to the given sink, and returns a function that stops it."""


class Output(Protocol):
    """Turns one request's events, other than `Failed`, into chunks and a reply. It runs on the reader's thread."""

    choices: int
    top_logprobs: int
    prompt_tokens: int
    seed: int

    @property
    def is_finished(self) -> bool: ...

    def take(self, event: Any) -> Chunk | None: ...

    def reply(self) -> Reply: ...


class Stream(Generic[Value]):
    """Iterate it, with `for` or `async for`, for pieces of text. `reply()` or `await` gives the whole Reply.

    The request runs from the start, whether or not it is read. It stops at `cancel()`, at the end of a `with` block,
    when a wait for it is interrupted, and when the Stream is dropped. One reader at a time; any thread may cancel.
    """

    def __init__(self, output: Output, submit: Submit, model: object) -> None:
        self._model = model  # keeps it alive
        self._output = output
        self._is_cancelled = False
        self._error: Error | None = None
        self._mailbox: Mailbox[object] = Mailbox()  # None wakes the reader of a cancelled stream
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

    def reply(self) -> Reply[Value]:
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

    def __await__(self) -> Generator[Any, None, Reply[Value]]:
        async def whole() -> Reply[Value]:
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
        return not (self._is_cancelled or self._output.is_finished)

    def _chunk_of(self, event: object) -> Chunk | None:
        """Takes note of an event, and returns the chunk that it makes, if any."""
        if event is None:
            self._is_cancelled = True
        elif isinstance(event, Failed):
            self._error = event.error
        else:
            return self._output.take(event)
        return None


def output_of(stream: Stream) -> Output:
    """Returns what has been read of a stream so far. It is for the server, and is not part of the public API."""
    return stream._output
