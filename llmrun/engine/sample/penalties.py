"""These are the sampler stages for the logit bias and the penalties.

Each follows the API that defined it: vLLM, llama.cpp or OpenAI.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample.stage import LogitsProcessor
from llmrun.engine.sample.token_history import TokenHistory
from llmrun.engine.tokenizer import Tokenizer
from llmrun.types.logits import Logits


class LogitBias(LogitsProcessor):
    """Adds `logit_bias`, and bans the tokens that the model suppresses, and with `ignore_eos` the end tokens."""

    @classmethod
    def build(cls, params: SamplingParams, prompt: Sequence[int], vocabulary: Tokenizer) -> LogitsProcessor | None:
        banned = vocabulary.suppressed_tokens
        if params.ignore_eos:
            banned |= vocabulary.end_tokens
        biases = dict(params.logit_bias) | dict.fromkeys(banned, -math.inf)
        return cls(biases) if biases else None

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self.may_raise = max(biases.values()) > 0

    def apply(self, logits: Logits) -> None:
        logits[self._tokens] += self._biases


class RepetitionPenalty(LogitsProcessor):
    """Applies the `repetition_penalty` of transformers and vLLM, to every token of the prompt and the reply."""

    @classmethod
    def build(cls, params: SamplingParams, prompt: Sequence[int], vocabulary: Tokenizer) -> LogitsProcessor | None:
        return cls(params.repetition_penalty, prompt) if params.repetition_penalty != 1 else None

    def __init__(self, penalty: float, prompt: Sequence[int]) -> None:
        self._penalty = penalty
        self.may_raise = penalty < 1
        self._seen = set(prompt)
        self._distinct = TokenHistory(sorted(self._seen))

    def accept(self, token: int) -> None:
        if token not in self._seen:
            self._seen.add(token)
            self._distinct.append(token)

    def apply(self, logits: Logits) -> None:
        _scale(logits, self._distinct.tokens, self._penalty)


class RepeatPenalty(LogitsProcessor):
    """Applies the `repeat_penalty` of llama.cpp, to the last `repeat_last_n` tokens of the prompt and the reply."""

    @classmethod
    def build(cls, params: SamplingParams, prompt: Sequence[int], vocabulary: Tokenizer) -> LogitsProcessor | None:
        if params.repeat_penalty == 1 or params.repeat_last_n == 0:
            return None
        if params.repeat_last_n == -1:  # all tokens
            return RepetitionPenalty(params.repeat_penalty, prompt)
        return cls(params.repeat_penalty, params.repeat_last_n, prompt)

    def __init__(self, penalty: float, window: int, prompt: Sequence[int]) -> None:
        self._penalty = penalty
        self.may_raise = penalty < 1
        self._window = window
        self._history = TokenHistory(prompt[-window:])

    def accept(self, token: int) -> None:
        self._history.append(token)

    def apply(self, logits: Logits) -> None:
        _scale(logits, self._history.tokens[-self._window :], self._penalty)


class FrequencyPenalty(LogitsProcessor):
    """Applies OpenAI's `frequency_penalty` and `presence_penalty`, which count the reply alone."""

    @classmethod
    def build(cls, params: SamplingParams, prompt: Sequence[int], vocabulary: Tokenizer) -> LogitsProcessor | None:
        if params.frequency_penalty or params.presence_penalty:
            return cls(params.frequency_penalty, params.presence_penalty)
        return None

    def __init__(self, frequency: float, presence: float) -> None:
        self._frequency = frequency
        self._presence = presence
        self.may_raise = min(frequency, presence) < 0
        self._distinct = TokenHistory()
        self._counts = TokenHistory()  # of each token in `_distinct`
        self._index_of: dict[int, int] = {}

    def accept(self, token: int) -> None:
        if token not in self._index_of:
            self._index_of[token] = len(self._index_of)
            self._distinct.append(token)
            self._counts.append(0)
        self._counts.tokens[self._index_of[token]] += 1

    def apply(self, logits: Logits) -> None:
        logits[self._distinct.tokens] -= self._counts.tokens * self._frequency + self._presence


def _scale(logits: Logits, tokens: NDArray[np.intp], penalty: float) -> None:
    """Divides positive logits and multiplies the others. A token that is listed twice is still scaled once."""
    values = logits[tokens]
    logits[tokens] = np.where(values > 0, values / penalty, values * penalty)
