"""The sampler turns a row of logits into a token, through a chain of stages in llama-server's order.

First the processors change the logits, a user's own before the others. Then the filters narrow the candidates, and one
of those is drawn at the request's temperature. If a grammar forbids that token, the filters and the draw run again on
what the grammar allows.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.reasoning_budget import Draw, ReasoningBudget
from llmrun.engine.sample import gumbel
from llmrun.engine.sample.candidates import Candidates
from llmrun.engine.sample.dry_penalty import DryPenalty
from llmrun.engine.sample.filters import MinP, TopK, TopNSigma, TopP, TypicalP, Xtc
from llmrun.engine.sample.grammar_matcher import GrammarMatcher
from llmrun.engine.sample.penalties import FrequencyPenalty, LogitBias, RepeatPenalty, RepetitionPenalty
from llmrun.engine.sample.stage import Filter, LogitsProcessor
from llmrun.engine.sample.user_processors import UserProcessors
from llmrun.engine.tokenizer import Tokenizer
from llmrun.errors import EngineError
from llmrun.types.logits import TOP_LOGITS, Logits, RowCut

PROCESSORS: Sequence[type[LogitsProcessor]] = (
    LogitBias,
    RepetitionPenalty,
    RepeatPenalty,
    FrequencyPenalty,
    DryPenalty,
)
FILTERS: Sequence[type[Filter]] = (TopNSigma, TopK, TypicalP, TopP, MinP, Xtc)


class Sampler:
    """Owns the stages of one choice of a request. Each token of the reply must be passed to `accept`."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        choice: int,
        prompt: Sequence[int],
        vocabulary: Tokenizer,
        grammar: GrammarMatcher | None = None,
        last_filter: Filter | None = None,
        users: UserProcessors | None = None,
    ) -> None:
        self._users = users
        self._temperature = params.temperature
        self._seed = seed
        self._choice = choice
        self.grammar = grammar
        processors = (kind.build(params, prompt, vocabulary) for kind in PROCESSORS)
        self.processors = [stage for stage in processors if stage]
        filters = (kind.build(params) for kind in FILTERS)
        self.filters = [stage for stage in (*filters, last_filter) if stage]
        self._takes_best = params.temperature == 0 and not any(stage.may_drop_best for stage in self.filters)
        self._decisive_logits = self._count_decisive_logits(params)
        # Whether a row's highest logits are usually enough to draw the very token that the whole row would give.
        self.top_logits_suffice = self._decisive_logits <= TOP_LOGITS // 2

    def sample(
        self, logits: Logits, position: int, budget: ReasoningBudget | None = None, cut: RowCut | None = None
    ) -> int:
        """Returns the token for that position. It changes the logits, but not its own state.

        With a `cut`, it fetches the whole row unless the missing logits are sure to make no difference.
        """
        if self._users:
            if cut:
                return self.sample(cut.whole_row(), position, budget)
            self._users.apply(logits)
        for processor in self.processors:
            processor.apply(logits)
        is_steered = budget is not None and budget.is_spent
        if cut:
            token = None if is_steered else self._draw_from_top(logits, position, cut.floor)
            return self.sample(cut.whole_row(), position, budget) if token is None else token
        draw: Draw = functools.partial(self.draw, position=position)
        if budget and is_steered:
            draw = budget.steer(logits, draw)
        return self.grammar.choose(logits, draw) if self.grammar else draw(logits)

    def process_draft(self, logits: Logits, ahead: int) -> None:
        """Changes a drafter's logits nearly as `sample` will change the model's, that many tokens after the next.

        The penalties don't count the draft's own earlier tokens.
        """
        for processor in self.processors:
            if not (ahead and processor.follows_last_token):
                processor.apply(logits)

    def draw(self, logits: Logits, position: int) -> int:
        """Runs only the filters and the draw, which keep no state and so serve for any position."""
        best = int(logits.argmax())
        peak = float(logits[best])
        if not math.isfinite(peak):
            raise EngineError(
                "No token can be drawn: the logits are not finite. Either logit_bias bans them all, or the model's "
                "arithmetic overflowed. Try -fa off, an f16 KV cache, or another quant."
            )
        if self._takes_best:
            return best
        candidates = Candidates(logits, peak, (self._seed, self._choice, position))
        for stage in self.filters:
            stage.apply(candidates)
        return gumbel.draw(candidates, self._temperature)

    def accept(self, token: int) -> None:
        """Moves the stages on past a token of the reply."""
        for processor in self.processors:
            processor.accept(token)
        if self._users:
            self._users.accept(token)
        if self.grammar:
            self.grammar.accept(token)

    def _count_decisive_logits(self, params: SamplingParams) -> float:
        """Returns how many of the highest logits decide a draw, which is all of them if a processor may raise one."""
        if self._users or any(processor.may_raise for processor in self.processors):
            return math.inf
        if self._takes_best:
            return 1
        return params.top_k if self.filters and isinstance(self.filters[0], TopK) else math.inf

    def _draw_from_top(self, logits: Logits, position: int, floor: float) -> int | None:
        """Returns the token, or None if a logit at or below the floor, or a second draw, could change it."""
        if self.grammar and self.grammar.forced:
            return self.grammar.forced[0]
        if np.count_nonzero(logits > floor) < self._decisive_logits:
            return None
        token = self.draw(logits, position)
        return token if not self.grammar or self.grammar.allows(token) else None
