"""Defines a step as the scheduler hands it out, and what the scheduler asks of whoever drafts for it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from llmrun.engine.request import Request
from llmrun.types.batch import Batch

Drafts = Mapping[Request, Sequence[int]]


class ScheduledStep(NamedTuple):
    """A step that the scheduler has decided on, and has already entered in the prefix cache."""

    batch: Batch
    requests: Sequence[Request]  # one for each span
    awaiting: set[Request]  # those that still want their rows, which one that has left or guessed wrong doesn't
    cells: int  # of all spans
    draft_tokens: int
    has_prompt: bool  # whether any span reads a prompt, or leads to its request's first token


class Drafter(Protocol):
    """Guesses requests' next tokens. `SpeculationPolicy` is the real one."""

    def propose(self, requests: Sequence[Request], room: int, may_chain: bool) -> Drafts:
        """Returns the drafts for a step that has one token of each request, and room for that many more.

        With `may_chain` there is one request, and `extend` may add to its draft before the step has ended.
        """

    def extend(self, request: Request, room: int, steps_in_flight: int) -> Sequence[int]:
        """Returns the guesses for a step that follows the request's own in flight, if one is worth it."""
