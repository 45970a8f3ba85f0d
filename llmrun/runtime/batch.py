"""Runs many chats at once for `Model.chat_many`, and shows their progress."""

import contextlib
import queue
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from llmrun.chat.chat_request import CHAT_OPTIONS, chat_request_of
from llmrun.errors import ArgumentError, Error
from llmrun.outputs import Reply
from llmrun.runtime.inputs import checked_settings, with_iterators_read
from llmrun.runtime.stream import Stream
from llmrun.system.interruptible import next_of
from llmrun.system.progress import progress

# So a slot that comes free is filled in the next step, and another user's request waits behind few of these.
_OPEN_PER_SLOT = 2


def replies_to(
    prompts: Sequence[Any], options: Mapping[str, Any], start: Callable[[Any, Mapping[str, Any]], Stream], slots: int
) -> list[Reply]:
    """Returns a reply for each prompt. Any error but a prompt's own ArgumentError stops all at once, as Ctrl-C does."""
    options = with_iterators_read(options)
    checked_settings(options, CHAT_OPTIONS)
    chat_request_of("", None, options)  # so that a bad option is refused once, and not for each prompt
    batch = _Batch(len(prompts))
    try:
        with _progress_of(len(prompts)) as show:
            batch.run(lambda index: start(prompts[index], options), _OPEN_PER_SLOT * slots, show)
    except Error as error:
        error.replies = batch.replies
        raise
    return [reply for reply in batch.replies if reply]


class _Batch:
    """Holds the replies so far. The caller's thread starts the requests, and a thread of the pool reads each."""

    def __init__(self, count: int) -> None:
        self.replies: list[Reply | None] = [None] * count
        self._refusals: dict[int, ArgumentError] = {}
        self._open: dict[Future[Reply], tuple[int, Stream]] = {}
        self._finished: queue.SimpleQueue[Future[Reply]] = queue.SimpleQueue()

    def run(self, start: Callable[[int], Stream], most_open: int, show: Callable[[float], None]) -> None:
        count = len(self.replies)
        with ThreadPoolExecutor(most_open, "llmrun_batch") as readers:
            try:
                for index in range(count):
                    if len(self._open) == most_open:
                        self._take_next()
                        show((index - len(self._open)) / count)
                    with self._refusal_noted(index):
                        stream = start(index)
                        future = readers.submit(stream.reply)
                        self._open[future] = (index, stream)
                        future.add_done_callback(self._finished.put)
                while self._open:
                    self._take_next()
                    show((count - len(self._open)) / count)
            finally:
                for _, stream in self._open.values():
                    stream.cancel()
        if self._refusals:
            first = min(self._refusals)
            error = self._refusals[first]
            error.add_note(
                f"That was prompts[{first}]. {len(self._refusals)} of {count} prompts were refused, and the error's "
                "`replies` has the replies to the others."
            )
            raise error

    def _take_next(self) -> None:
        future = next_of(self._finished)
        index, _ = self._open.pop(future)
        with self._refusal_noted(index):
            self.replies[index] = future.result()

    @contextlib.contextmanager
    def _refusal_noted(self, index: int) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            self._refusals[index] = error


def _progress_of(count: int) -> contextlib.AbstractContextManager[Callable[[float], None]]:
    """Shows progress only where a person watches: in a terminal or a notebook."""
    is_watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    return progress(f"{count:,} replies") if is_watched and count else contextlib.nullcontext(lambda done: None)
