"""This is llama.cpp's `infill` sampler, which ends a code completion as soon as the model is unsure of the next token.

Editors ask for it in place of a temperature. It is no sampling setting, and only an `Infill` turns it on.
"""

import itertools

import numpy as np

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample.candidates import Candidates
from llmrun.engine.sample.stage import Filter
from llmrun.engine.tokenizer import Tokenizer

_END_WEIGHT = 3  # of the end tokens' probability, against the mean of the others
_LEAST_PROBABILITY = 0.2
_MOST_CANDIDATES = 100  # every pair of them is compared. Editors ask for a top-k of 40.


class InfillFilter(Filter):
    """Keeps the few tokens that are likely once those with the same start are pooled, or else only end tokens."""

    may_drop_best = True

    @classmethod
    def build(cls, params: SamplingParams) -> Filter | None:
        return None

    def __init__(self, vocabulary: Tokenizer) -> None:
        self._vocabulary = vocabulary

    def apply(self, candidates: Candidates) -> None:
        candidates.keep_top(_MOST_CANDIDATES)
        tokens = candidates.tokens.tolist()
        probabilities = np.exp(candidates.logits - candidates.peak)
        probabilities /= probabilities.sum()
        is_end = np.array([token in self._vocabulary.end_tokens for token in tokens])
        if _END_WEIGHT * probabilities[is_end].sum() * len(tokens) > probabilities[~is_end].sum():
            candidates.keep_any(is_end.nonzero()[0], is_sorted=True)
            return
        pooled = np.array(self._pooled(tokens, probabilities.tolist()))
        is_likely = ~is_end & (pooled >= _LEAST_PROBABILITY)
        if not is_likely.any():
            candidates.replace_with(min(self._vocabulary.end_tokens))
            return
        is_likely &= pooled >= pooled[is_likely | is_end].sum() / (is_likely.sum() + 1)
        candidates.keep_any((is_likely | is_end).nonzero()[0], is_sorted=True)

    def _pooled(self, tokens: list[int], probabilities: list[float]) -> list[float]:
        """Wherever one token is the start of another, it gives the probability of both to the likelier."""
        texts = [b"" if is_control else data for data, is_control in map(self._vocabulary.piece, tokens)]
        for short, long in itertools.permutations(range(len(tokens)), 2):
            if probabilities[short] and probabilities[long] and texts[short] and texts[long].startswith(texts[short]):
                winner, loser = (long, short) if probabilities[long] > probabilities[short] else (short, long)
                probabilities[winner] += probabilities[loser]
                probabilities[loser] = 0
        return probabilities
