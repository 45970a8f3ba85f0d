"""The DRY penalty lowers any token that would extend a run of tokens that has occurred before.

It gives llama.cpp's results, but keeps the lengths of all matches up to date instead of searching at every step.
"""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample.stage import LogitsProcessor
from llmrun.engine.sample.token_history import TokenHistory
from llmrun.engine.tokenizer import Tokenizer
from llmrun.types.logits import Logits

_LOG_FLOAT32_MAX = 88.7228391
_MOST_PENALTY = 1e30
# These two are llama.cpp's limits on a sequence breaker.
_BREAKER_BYTES = 40
_TAIL_TOKENS = 20
# Matches inside the prompt count up to this length. Only with a base under 1.09 could a longer one weigh more.
_PROMPT_MATCH_TOKENS = 1024


@dataclass(frozen=True)
class _Breakers:
    """The sequence breakers as tokens. A run doesn't reach back across one.

    A breaker may lie within one token, or start at the end of one, its head, and go on in others, its tail.
    """

    whole: frozenset[int]  # the tokens that contain a breaker
    heads: dict[tuple[int, ...], set[int]]  # by tail


@functools.lru_cache(maxsize=16)
def _breakers_of(vocabulary: Tokenizer, strings: tuple[str, ...]) -> _Breakers:
    pieces = [vocabulary.piece(token)[0] for token in range(vocabulary.size)]
    whole: set[int] = set()
    heads = collections.defaultdict(set)
    for string in strings:
        breaker = string.encode()[:_BREAKER_BYTES]
        whole.update(token for token, piece in enumerate(pieces) if breaker in piece)
        starts = tuple(breaker[:cut] for cut in range(1, len(breaker)))
        possible_heads = [token for token, piece in enumerate(pieces) if piece.endswith(starts)]
        for token in possible_heads:
            for start in filter(pieces[token].endswith, starts):
                rest = breaker[len(start) :].decode(errors="replace")
                tail = tuple(vocabulary.tokenize(rest, parse_special=False)[:_TAIL_TOKENS])
                heads[tail].add(token)
    return _Breakers(frozenset(whole), dict(heads))


class DryPenalty(LogitsProcessor):
    """Subtracts multiplier * base ** (length - allowed length) from a token that would extend a run of that length."""

    may_raise = False
    follows_last_token = True

    @classmethod
    def build(cls, params: SamplingParams, prompt: Sequence[int], vocabulary: Tokenizer) -> LogitsProcessor | None:
        if not (params.dry_multiplier and params.dry_penalty_last_n):
            return None
        return cls(params, _breakers_of(vocabulary, params.dry_sequence_breakers), prompt)

    def __init__(self, params: SamplingParams, breakers: _Breakers, prompt: Sequence[int]) -> None:
        self._multiplier = params.dry_multiplier
        self._base = params.dry_base
        self._allowed = params.dry_allowed_length
        self._window = params.dry_penalty_last_n if params.dry_penalty_last_n > 0 else 2**31
        self._max_exponent = int(_LOG_FLOAT32_MAX / math.log(self._base)) if self._base > 1.000001 else 0
        self._breakers = breakers
        self._tail_lengths = sorted({len(tail) for tail in breakers.heads})
        # These are the indexes of the first and the last token of the breaker that starts latest.
        self._breaker_first = -1
        self._breaker_last = -1

        # Matches longer than the largest exponent all weigh the same, so the prompt's end is enough to start from.
        replayed = self._allowed + min(self._max_exponent, _PROMPT_MATCH_TOKENS) + _TAIL_TOKENS
        self._history = TokenHistory(prompt[:-replayed])
        # By place in the window, this has how many of the tokens just before it equal the last tokens of the history.
        self._matches = np.zeros(min(len(self._history.tokens), self._window), np.intp)
        for token in prompt[-replayed:]:
            self.accept(token)

    def accept(self, token: int) -> None:
        in_window = self._history.tokens[len(self._history.tokens) - len(self._matches) :]
        # Where the window has this token, the match grows by one and moves one place on. All other matches end.
        matches = np.zeros(len(in_window) + 1, np.intp)
        np.add(self._matches, 1, out=matches[1:], where=in_window == token)
        self._matches = matches[-self._window :]
        self._history.append(token)
        self._find_breaker(token)

    def apply(self, logits: Logits) -> None:
        tokens = self._history.tokens
        window_start = len(tokens) - len(self._matches)
        since_breaker = len(tokens)
        if self._breaker_first >= window_start:
            since_breaker = len(tokens) - 1 - self._breaker_last
        places = (self._matches >= self._allowed).nonzero()[0]
        matches = self._matches[places].tolist()
        next_tokens = tokens[window_start + places].tolist()
        longest: dict[int, int] = {}  # for each token, the longest run that it would extend
        for place, match, token in zip(places.tolist(), matches, next_tokens, strict=True):
            length = min(match, place, since_breaker)  # a match ends at the window's edge, and at a breaker
            if length >= max(self._allowed, longest.get(token, 0)) and token not in self._breakers.whole:
                longest[token] = length
        for token, length in longest.items():
            penalty = self._multiplier * self._base ** min(length - self._allowed, self._max_exponent)
            logits[token] -= min(penalty, _MOST_PENALTY)

    def _find_breaker(self, token: int) -> None:
        """Notes a breaker that ends with this token, which is the history's last."""
        tokens = self._history.tokens
        last = len(tokens) - 1
        if token in self._breakers.whole:
            self._breaker_first = last
            self._breaker_last = last
        for tail_length in self._tail_lengths:
            first = last - tail_length
            heads = self._breakers.heads.get(tuple(tokens[first + 1 :].tolist()), ())
            if first >= max(self._breaker_first, 0) and int(tokens[first]) in heads:
                self._breaker_first = first
                self._breaker_last = last
