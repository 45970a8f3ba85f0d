"""What speculation needs of anything that guesses a request's next tokens."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from llmrun.engine.request import Request


class Proposer(Protocol):
    def chances(self, request: Request, most: int) -> list[float]:
        """For each token that it could draft, the chance that this one and all before it are accepted."""

    def seconds(self, counts: Mapping[Request, int]) -> float:
        """What `draft` would take."""

    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        """At most that many tokens for each, after `chances`."""

    def follow(self, running: Collection[Request]) -> None:
        """Before each step, to see what has become of its drafts and which requests are left."""

    def flush(self) -> None:
        """Forgets every text."""
