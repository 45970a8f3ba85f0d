"""Edits to a request's logits. Each keeps its own state, updates it per token, and touches only the logits it must."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample.dry_penalty import Breakers, DryPenalty
from llmrun.engine.sample.token_history import TokenHistory
from llmrun.engine.tokenizer import Tokenizer
from llmrun.types.batch import Logits


class Penalty(Protocol):
    def accept(self, token: int) -> None: ...
    def apply(self, logits: Logits) -> None: ...


def penalties(sampling: SamplingParams, prompt: Sequence[int], vocabulary: Tokenizer) -> list[Penalty]:
    """Those that are on, in the order in which they apply."""
    chain: list[Penalty] = []
    banned = vocabulary.suppressed_tokens | (vocabulary.end_tokens if sampling.ignore_eos else frozenset())
    if biases := dict(sampling.logit_bias) | dict.fromkeys(banned, -math.inf):
        chain.append(Bias(biases))
    if sampling.repetition_penalty != 1:
        chain.append(EverSeen(sampling.repetition_penalty, prompt))
    if sampling.repeat_penalty != 1 and sampling.repeat_last_n == -1:
        chain.append(EverSeen(sampling.repeat_penalty, prompt))
    elif sampling.repeat_penalty != 1 and sampling.repeat_last_n:
        chain.append(RecentlySeen(sampling.repeat_penalty, sampling.repeat_last_n, prompt))
    if sampling.frequency_penalty or sampling.presence_penalty:
        chain.append(Occurrences(sampling.frequency_penalty, sampling.presence_penalty))
    if sampling.dry_multiplier and sampling.dry_penalty_last_n:
        chain.append(DryPenalty(sampling, Breakers.of(vocabulary, sampling.dry_sequence_breakers), prompt))
    return chain


class Bias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._ids = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)

    def accept(self, token: int) -> None:
        pass

    def apply(self, logits: Logits) -> None:
        logits[self._ids] += self._biases


class EverSeen:
    def __init__(self, penalty: float, prompt: Sequence[int]) -> None:
        self._penalty = penalty
        self._seen = set(prompt)
        self._distinct = TokenHistory(sorted(self._seen))

    def accept(self, token: int) -> None:
        if token not in self._seen:
            self._seen.add(token)
            self._distinct.append(token)

    def apply(self, logits: Logits) -> None:
        _scale(logits, self._distinct.tokens, self._penalty)


class RecentlySeen:
    def __init__(self, penalty: float, window: int, prompt: Sequence[int]) -> None:
        self._penalty, self._window = penalty, window
        self._history = TokenHistory(prompt[-window:])

    def accept(self, token: int) -> None:
        self._history.append(token)

    def apply(self, logits: Logits) -> None:
        _scale(logits, self._history.tokens[-self._window :], self._penalty)


class Occurrences:
    """OpenAI's frequency and presence penalties, which count the output alone."""

    def __init__(self, frequency: float, presence: float) -> None:
        self._frequency, self._presence = frequency, presence
        self._places: dict[int, int] = {}
        self._distinct, self._counts = TokenHistory(), TokenHistory()

    def accept(self, token: int) -> None:
        if token not in self._places:
            self._places[token] = len(self._places)
            self._distinct.append(token)
            self._counts.append(0)
        self._counts.tokens[self._places[token]] += 1

    def apply(self, logits: Logits) -> None:
        logits[self._distinct.tokens] -= self._counts.tokens * self._frequency + self._presence


def _scale(logits: Logits, ids: NDArray[np.intp], penalty: float) -> None:
    """An id may repeat: each copy writes the same value."""
    values = logits[ids]
    logits[ids] = np.where(values > 0, values / penalty, values * penalty)
