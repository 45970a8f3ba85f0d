"""One choice of a request, as the engine holds it. All its state follows from its tokens."""

import math
import time
from array import array
from collections.abc import Sequence

import numpy as np

from llmrun.engine.detokenizer import Detokenizer
from llmrun.engine.model_runner import Logits
from llmrun.engine.protocol import Finish, Generate, Step
from llmrun.engine.sample.grammar_matcher import Grammar, is_marker
from llmrun.engine.sample.penalties import penalties
from llmrun.engine.sample.sampler import draw, top
from llmrun.engine.tokenizer import Tokenizer
from llmrun.outputs import Logprob


class Request:
    def __init__(
        self,
        id: int,
        choice: int,
        command: Generate,
        prompt: Sequence[int],
        vocabulary: Tokenizer,
        max_length: int,
        grammar: Grammar | None = None,
    ) -> None:
        self.id, self._choice = id, choice
        self.tokens = array("i", prompt)
        self._prompt_length = len(prompt)
        self._sampling, self._seed = command.sampling, command.seed
        self._vocabulary, self._grammar, self._markers = vocabulary, grammar, command.markers
        self._prompt_logprobs: list[Logprob] = []
        if self._sampling.prompt_logprobs and not choice:
            self._prompt_logprobs.append(Logprob(prompt[0], vocabulary.piece(prompt[0])[0], math.nan))
        self.uses_others = self._sampling.cache_prompt
        self.may_reuse = self.uses_others and not self.is_scoring
        max_tokens = self._sampling.max_tokens
        self._max_length = max_length if max_tokens is None else min(max_length, len(prompt) + max_tokens)
        self._penalties = penalties(self._sampling, prompt, vocabulary)
        self._text = Detokenizer(self._sampling.stop)
        self._cached_tokens = self.draft_tokens = self._accepted_tokens = 0
        self._started_at = self._first_token_at = 0.0
        for token, logprob in (command.made[choice] if command.made else None) or ():
            self._accept(token, logprob)

    @property
    def has_output(self) -> bool:
        return bool(self._first_token_at)

    @property
    def is_streaming(self) -> bool:
        """Beyond its first token."""
        return len(self.tokens) > self._prompt_length + 1

    @property
    def is_scoring(self) -> bool:
        """Whether it needs the logits of every token, for its prompt's log probabilities."""
        return 0 < len(self._prompt_logprobs) < self._prompt_length

    @property
    def forced(self) -> Sequence[int]:
        return self._grammar.forced if self._grammar else ()

    @property
    def room(self) -> int:
        """For draft tokens, before the last token that it may draw."""
        return max(0, self._max_length - len(self.tokens) - 1)

    def guess(self, logits: Logits, ahead: int) -> int:
        """What it would draw from these logits, that many tokens after the next."""
        return draw(logits, self._sampling, (self._seed, self._choice, len(self.tokens) + ahead))

    def start(self, cached_tokens: int) -> None:
        """Called again after a preemption."""
        if not self._started_at:
            self._started_at, self._cached_tokens = time.perf_counter(), min(cached_tokens, self._prompt_length)
        self.may_reuse = not self.is_scoring

    def score(self, start: int, rows: Logits) -> None:
        """The first row is that of the token at `start`."""
        for at, logits in enumerate(rows, start + 1):
            if at == len(self._prompt_logprobs) < self._prompt_length:
                self._prompt_logprobs.append(self._logprob(logits, self.tokens[at]))
        self.may_reuse = not self.is_scoring

    def advance(self, logits: Logits, drafted: int | None = None) -> Step:
        """Draws the next token, whatever was `drafted` for it. It changes the logits."""
        self._first_token_at = self._first_token_at or time.perf_counter()
        if len(self.tokens) >= self._max_length:
            return Step(self._choice, None, "", (), self._finish("length"))
        raw = logits.copy() if self._sampling.logprobs else None
        for penalty in self._penalties:
            penalty.apply(logits)
        token = (
            self._grammar.choose(logits, lambda each: self.guess(each, 0)) if self._grammar else self.guess(logits, 0)
        )
        self._accepted_tokens += token == drafted
        return self._accept(token, None if raw is None else self._logprob(raw, token))

    def _accept(self, token: int, logprob: Logprob | None) -> Step:
        self.tokens.append(token)
        for penalty in self._penalties:
            penalty.accept(token)

        data, is_control = self._vocabulary.piece(token)
        ended = token in self._vocabulary.end_tokens or (
            is_control and data.decode(errors="replace") in self._sampling.stop
        )
        full = len(self.tokens) == self._max_length
        if self._grammar and not ended:
            self._grammar.accept(token)
        logprob = None if ended else logprob
        is_hidden = ended or (is_control and not is_marker(data, self._markers))
        text, logprobs = self._text.feed(b"" if is_hidden else data, logprob, last=ended or full)
        finish = self._finish("stop") if ended or self._text.stop else self._finish("length") if full else None
        return Step(self._choice, token, text, logprobs, finish, logprob)

    def _logprob(self, logits: Logits, token: int) -> Logprob:
        peak = float(logits.max())
        log_total = peak + math.log(np.exp(logits - peak).sum())

        def entry(each: int, likeliest: tuple[Logprob, ...] = ()) -> Logprob:
            return Logprob(each, self._vocabulary.piece(each)[0], float(logits[each]) - log_total, likeliest)

        count = self._sampling.top_logprobs
        return entry(token, tuple(map(entry, top(logits, count).tolist())) if count else ())

    def _finish(self, reason: str) -> Finish:
        prefill_s, decode_s = self._first_token_at - self._started_at, time.perf_counter() - self._first_token_at
        drafts, scores = (self.draft_tokens, self._accepted_tokens), tuple(self._prompt_logprobs)
        return Finish(reason, self._cached_tokens, prefill_s, decode_s, *drafts, self._text.stop, scores)
