"""The DRY penalty: it lowers any token that would extend a run of tokens that has occurred before.

It gives llama.cpp's results, but keeps the lengths of all matches up to date instead of searching at every step.
"""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample.token_history import TokenHistory
from llmrun.engine.tokenizer import Tokenizer
from llmrun.types.batch import Logits

_LOG_FLOAT32_MAX = 88.7228391
# llama.cpp's limits on a breaker.
_BREAKER_BYTES, _TAIL_TOKENS = 40, 20
# Matches inside the prompt count up to this length. Only with a base under 1.09 could a longer one weigh more.
_PROMPT_MATCH_TOKENS = 1024


@dataclass(frozen=True)
class Breakers:
    """Where a run may not reach back across."""

    whole: frozenset[int]  # tokens that contain a breaker
    heads: dict[tuple[int, ...], set[int]]  # by the tokens of a breaker's rest, those that end with its start

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def of(vocabulary: Tokenizer, strings: tuple[str, ...]) -> "Breakers":
        pieces = [vocabulary.piece(token)[0] for token in range(vocabulary.size)]
        whole: set[int] = set()
        heads = collections.defaultdict(set)
        for breaker in (string.encode()[:_BREAKER_BYTES] for string in strings):
            whole.update(token for token, piece in enumerate(pieces) if breaker in piece)
            starts = tuple(breaker[:cut] for cut in range(1, len(breaker)))
            for token in (token for token, piece in enumerate(pieces) if piece.endswith(starts)):
                for start in filter(pieces[token].endswith, starts):
                    rest = breaker[len(start) :].decode(errors="replace")
                    heads[tuple(vocabulary.tokenize(rest, parse_special=False)[:_TAIL_TOKENS])].add(token)
        return Breakers(frozenset(whole), dict(heads))


class DryPenalty:
    def __init__(self, sampling: SamplingParams, breakers: Breakers, prompt: Sequence[int]) -> None:
        self._multiplier, self._base = sampling.dry_multiplier, sampling.dry_base
        self._allowed = sampling.dry_allowed_length
        self._window = sampling.dry_penalty_last_n if sampling.dry_penalty_last_n > 0 else 2**31
        self._max_exponent = int(_LOG_FLOAT32_MAX / math.log(self._base)) if self._base > 1.000001 else 0
        self._breakers = breakers
        self._tail_lengths = sorted({len(tail) for tail in breakers.heads})
        self._break = (-1, -1)  # the positions of the first and last token of the breaker that starts latest

        # Matches longer than the largest exponent all weigh the same, so the prompt's end is enough to start from.
        replayed = self._allowed + min(self._max_exponent, _PROMPT_MATCH_TOKENS) + _TAIL_TOKENS
        self._history = TokenHistory(prompt[:-replayed])
        # By position in the window: how many of the tokens just before it equal the last tokens of the history.
        self._matches = np.zeros(min(len(self._history.tokens), self._window), np.intp)
        for token in prompt[-replayed:]:
            self.accept(token)

    def accept(self, token: int) -> None:
        earlier = self._history.tokens[len(self._history.tokens) - len(self._matches) :]
        matches = np.zeros(len(earlier) + 1, np.intp)
        np.multiply(self._matches + 1, earlier == token, out=matches[1:])
        self._matches = matches[-self._window :]
        self._history.append(token)

        tokens = self._history.tokens
        last = len(tokens) - 1
        if token in self._breakers.whole:
            self._break = (last, last)
        for length in self._tail_lengths:
            first = last - length
            heads = self._breakers.heads.get(tuple(tokens[first + 1 :].tolist()), ())
            if first >= max(self._break[0], 0) and int(tokens[first]) in heads:
                self._break = (first, last)

    def apply(self, logits: Logits) -> None:
        tokens = self._history.tokens
        window_start = len(tokens) - len(self._matches)
        limit = len(tokens) - 1 - self._break[1] if self._break[0] >= window_start else len(tokens)
        places = (self._matches >= self._allowed).nonzero()[0]
        longest: dict[int, int] = {}
        for place, match, token in zip(
            places.tolist(), self._matches[places].tolist(), tokens[window_start + places].tolist(), strict=True
        ):
            length = min(match, place, limit)  # a match ends at the window's edge, and at a breaker
            if length >= max(self._allowed, longest.get(token, 0)) and token not in self._breakers.whole:
                longest[token] = length
        for token, length in longest.items():
            penalty = self._multiplier * self._base ** min(length - self._allowed, self._max_exponent)
            logits[token] -= min(penalty, 1e30)
