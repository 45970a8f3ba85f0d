"""Estimates, from recent steps, how many of a drafter's tokens are accepted and how long its steps take."""

import collections
import statistics
from dataclasses import dataclass

# The acceptance rate starts out hopeful, and what was seen fades back to that, so that drafting is tried now and then.
FIRST_RATE = 0.75
_PRIOR_WEIGHT = 6  # tokens
_KEPT_AT_A_STEP = 0.995


@dataclass
class AcceptanceRate:
    """Counts the draft tokens that were verified and those that were accepted, with recent ones weighing most."""

    accepted: float = 0
    verified: float = 0

    def estimate(self, prior: float) -> float:
        return (self.accepted + _PRIOR_WEIGHT * prior) / (self.verified + _PRIOR_WEIGHT)

    def fade(self) -> None:
        self.accepted *= _KEPT_AT_A_STEP
        self.verified *= _KEPT_AT_A_STEP


class TypicalTime:
    """A median of recent times. It fades while it isn't measured, so that one slow step can't end drafting for good."""

    def __init__(self) -> None:
        self._samples = collections.deque[float](maxlen=5)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self._samples.append(seconds)
        self.seconds = statistics.median_low(self._samples)

    def fade(self) -> None:
        self.seconds *= _KEPT_AT_A_STEP
