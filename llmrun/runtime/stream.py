"""A request in flight."""

import contextlib
import copy
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from llmrun.engine.protocol import Accepted, Event, Failed, Finish, Step
from llmrun.errors import ArgumentError, Error
from llmrun.reply import Choice, Chunk, Logprob, Reply, Timings, Usage
from llmrun.runtime.ledger import CANCELLED, Sink
from llmrun.runtime.mailbox import Mailbox


@dataclass
class _Choice:
    texts: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish: Finish | None = None


class Stream:
    """Iterate it, with `for` or `async for`, for pieces of text. `reply()` or `await` gives the whole Reply.

    The request runs from the start, whether or not it is read. It stops at `cancel()`, at the end of a `with` block,
    when a wait for it is interrupted, and when the Stream is dropped. One reader at a time; any thread may cancel.
    """

    def __init__(self, choices: int, seed: int, submit: Callable[[Sink], Callable[[], None]]) -> None:
        self._submit = submit  # keeps the model alive
        self._seed = seed
        self._choices = [_Choice() for _ in range(choices)]
        self._unfinished = len(self._choices)
        self._prompt_tokens = 0
        self._error: Error | None = None
        self._mailbox: Mailbox[Event | None] = Mailbox()
        # The sink holds no reference to the Stream, so that dropping that cancels the request.
        self._stop_work = weakref.finalize(self, submit(self._mailbox.put))

    def cancel(self) -> None:
        """Stops the work within a step. The reply keeps what was made, with the finish reason "cancelled"."""
        self._stop_work()
        self._mailbox.put(None)

    def reply(self) -> Reply:
        """Waits for the end."""
        while self._next_chunk():
            pass
        return self._reply()

    def chunks(self) -> Iterator[Chunk]:
        """Text, log probabilities and finish reasons of all `n` choices.

        The first is empty, and says that the prompt was accepted.
        """
        return iter(self._next_chunk, None)

    async def achunks(self) -> AsyncIterator[Chunk]:
        """`chunks`, for `async for`."""
        while chunk := await self._next_chunk_async():
            yield chunk

    async def _bursts(self) -> AsyncIterator[list[Chunk]]:
        """All the chunks that have arrived, so that the server can send them in one write."""
        while chunk := await self._next_chunk_async():
            burst = [chunk]
            with contextlib.suppress(Error):  # the next read raises it again
                while not self._mailbox.empty() and (chunk := self._next_chunk()):
                    burst.append(chunk)
            yield burst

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
            return self._reply()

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
        if len(self._choices) > 1:
            raise ArgumentError(f"The text of {len(self._choices)} choices can't be one stream. Iterate chunks().")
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
            choice = self._choices[event.choice]
            choice.texts.append(event.text)
            choice.logprobs += event.logprobs
            if event.token is not None:
                choice.tokens.append(event.token)
            if event.finish:
                choice.finish = event.finish
                self._unfinished -= 1
            return Chunk(event.choice, event.text, event.logprobs, event.finish.reason if event.finish else None)
        if isinstance(event, Accepted):
            self._prompt_tokens = event.prompt_tokens
            return Chunk(0, "")
        self._unfinished = 0
        self._error = event.error if isinstance(event, Failed) else None
        self._is_open()
        return None

    def _reply(self) -> Reply:
        finishes = [choice.finish or CANCELLED for choice in self._choices]
        choices = tuple(
            Choice("".join(choice.texts), finish.reason, tuple(choice.tokens), tuple(choice.logprobs))
            for choice, finish in zip(self._choices, finishes, strict=True)
        )
        usage = Usage(self._prompt_tokens, sum(len(choice.tokens) for choice in choices), finishes[0].cached_tokens)
        prefill_s, decode_s = finishes[0].prefill_s, max(finish.decode_s for finish in finishes)
        decoded = sum(max(0, len(choice.tokens) - 1) for choice in choices)  # the first token comes with the prompt
        prefill_speed = (usage.prompt_tokens - usage.cached_tokens) / prefill_s if prefill_s else 0.0
        drafts = sum(each.draft_tokens for each in finishes), sum(each.draft_tokens_accepted for each in finishes)
        timings = Timings(prefill_s, decode_s, prefill_speed, decoded / decode_s if decode_s else 0.0, *drafts)
        return Reply(choices, usage, timings, self._seed)
