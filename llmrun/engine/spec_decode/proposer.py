"""Defines a proposer: anything that guesses a request's next tokens, so that one step can verify several."""

import abc
from collections.abc import Mapping, Sequence

from llmrun.engine.kv.slot import Slot
from llmrun.engine.request import Request


class Proposer(abc.ABC):
    """A source of draft tokens. Only the decode thread calls it, and only through `SpeculationPolicy`.

    A wrong draft costs time, but never changes a reply. A subclass needs only `chances` and `draft`.
    """

    can_chain = True  # whether it can add to a draft that is still being verified

    @abc.abstractmethod
    def chances(self, request: Request, most: int) -> list[float]:
        """Returns, for each token that it could draft, the chance that this one and all before it are accepted."""

    @abc.abstractmethod
    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        """Returns at most that many tokens for each request. `chances` has just been called for each.

        A draft always starts after the request's `tokens`, so a longer one repeats its `guesses` in flight.
        """

    def seconds(self, counts: Mapping[Request, int]) -> float:
        """Estimates how long `draft` would take."""
        return 0

    def update(self, running: Mapping[Request, Slot]) -> None:  # noqa: B027
        """Learns, before each step, what has become of its drafts and which requests are left."""

    def prepare(self, is_hurried: bool) -> None:  # noqa: B027
        """Works while a step is computed. Where steps are so quick that it `is_hurried`, it saves work for here."""

    def flush(self) -> None:  # noqa: B027
        """Forgets every text."""
