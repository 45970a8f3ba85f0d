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


class DraftLimits(NamedTuple):
    """Says what drafts a step can take."""

    room: int  # the most draft tokens, of all requests together
    may_chain: bool = False  # there is one request, and `extend` may add to its draft before the step has ended
    snapshots: int = 0  # drafts of one length up to this, one for each request, are undone at no cost
    needs_snapshots: bool = False  # no other drafts can be undone


class Drafter(Protocol):
    """Guesses requests' next tokens. `SpeculationPolicy` is the real one."""

    def propose(self, requests: Sequence[Request], limits: DraftLimits) -> Drafts:
        """Returns the drafts for a step that has one token of each request."""

    def extend(self, request: Request, room: int, steps_in_flight: int) -> Sequence[int]:
        """Returns the guesses for a step that follows the request's own in flight, if one is worth it."""
