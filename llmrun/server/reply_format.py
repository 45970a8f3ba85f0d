"""Defines what a dialect must provide to have a model's replies sent in its own JSON."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from llmrun import Chunk, Reply
from llmrun.server.http import Json


class ReplyFormat(ABC):
    """Turns the replies to one request, one for each of its prompts, into JSON. It does no I/O, and may keep state.

    Without streaming, only `whole` is called. A stream calls `opening`, then `events` for each chunk, and then
    `closing`. `failure` takes the place of the rest at any point, even before `opening`.
    """

    can_say_cancelled = False  # if the API has no such finish reason, an aborted reply becomes an error

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json | list[Json]:
        """Returns the body of a response that is not streamed."""

    def opening(self) -> Iterable[Json]:
        """Returns the first events of a stream."""
        return ()

    @abstractmethod
    def events(self, prompt_index: int, chunk: Chunk) -> Iterable[Json]:
        """Returns the events for one chunk of one prompt's reply."""

    @abstractmethod
    def closing(self, replies: Sequence[Reply]) -> Iterable[Json]:
        """Returns the last events of a stream whose replies have all ended."""

    def failure(self, error_body: Json) -> Iterable[Json]:
        """Returns the last events of a stream that ends with this error."""
        return [error_body]

    def heartbeat(self) -> Json | None:
        """Returns an event that keeps a silent stream alive, or None where a server-sent comment will do."""
        return None
