"""Defines the two kinds of sampler stage: one changes a row of logits, and the other narrows the candidates.

To add a sampler, subclass one of the two, and put the class in its place in `PROCESSORS` or `FILTERS` in `sampler.py`.
"""

import abc
from collections.abc import Sequence

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample.candidates import Candidates
from llmrun.engine.tokenizer import Tokenizer
from llmrun.types.logits import Logits


class LogitsProcessor(abc.ABC):
    """A stage that changes logits, such as a penalty. Each choice of a request has its own.

    Its state must follow from the prompt and the accepted tokens alone, so that another engine can replay a reply.
    """

    may_raise = True  # if no logit ever goes up, a worker need send only the highest of each row
    follows_last_token = False  # whether what it does is of use only for the very next token, and not in a draft

    @classmethod
    @abc.abstractmethod
    def build(cls, params: SamplingParams, prompt: Sequence[int], vocabulary: Tokenizer) -> "LogitsProcessor | None":
        """Returns the stage for a request, or None if the request leaves it off. Then it costs nothing."""

    @abc.abstractmethod
    def apply(self, logits: Logits) -> None:
        """Changes the row in place. A pass over all of it is slow, so it should touch only the logits that it must."""

    def accept(self, token: int) -> None:  # noqa: B027
        """Learns the token that was drawn."""


class Filter(abc.ABC):
    """A stage that narrows the candidates, such as top-k.

    It keeps no state, since it may run twice for one token under a grammar, and on a draft model's logits.
    """

    may_drop_best = False  # at temperature 0, the filters run only if one of them may

    @classmethod
    @abc.abstractmethod
    def build(cls, params: SamplingParams) -> "Filter | None":
        """Returns the stage for a request, or None if the request leaves it off. Then it costs nothing."""

    @abc.abstractmethod
    def apply(self, candidates: Candidates) -> None:
        """Drops candidates, and leaves at least one."""
