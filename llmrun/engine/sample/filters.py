"""These are the sampler stages that narrow the candidates: top-k, top-p and min-p."""

import math

import numpy as np

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample import gumbel
from llmrun.engine.sample.candidates import Candidates, top
from llmrun.engine.sample.stage import Filter

_FIRST_NUCLEUS_GUESS = 64  # tokens
_NUCLEUS_GROWTH = 8


class TopK(Filter):
    """Keeps the k likeliest tokens."""

    @classmethod
    def build(cls, params: SamplingParams) -> Filter | None:
        return cls(params.top_k) if params.top_k > 0 else None

    def __init__(self, k: int) -> None:
        self._k = k

    def apply(self, candidates: Candidates) -> None:
        if self._k < len(candidates.logits):
            candidates.keep_top(self._k)


class TopP(Filter):
    """Keeps the nucleus: the fewest tokens that hold the share p of the candidates' probability."""

    @classmethod
    def build(cls, params: SamplingParams) -> Filter | None:
        if params.top_p == 1:
            return None
        depth = gumbel.reach(params.temperature)
        if params.min_p:
            depth = min(depth, -math.log(params.min_p))
        return cls(params.top_p, depth)

    def __init__(self, p: float, depth: float) -> None:
        self._p = p
        self._depth = depth  # a token whose logit is further below the peak can't be drawn anyway

    def apply(self, candidates: Candidates) -> None:
        if not candidates.is_sorted:
            self._search_nucleus(candidates)
            return
        mass = np.exp(candidates.logits - candidates.peak).cumsum()
        candidates.keep_top(int(mass.searchsorted(self._p * mass[-1])) + 1)

    def _search_nucleus(self, candidates: Candidates) -> None:
        """Sorts more and more of the likeliest tokens. Sorting all is slow, and the nucleus is nearly always small."""
        logits = candidates.logits
        wanted_mass = self._p * float(np.exp(logits - candidates.peak).sum())
        floor = np.float32(candidates.peak - self._depth)
        count = _FIRST_NUCLEUS_GUESS
        while True:
            indexes = top(logits, count)
            likeliest = logits[indexes]
            mass = np.exp(likeliest - candidates.peak).cumsum(dtype=np.float64)
            if mass[-1] >= wanted_mass or likeliest[-1] < floor or count >= len(logits):
                break
            count *= _NUCLEUS_GROWTH
        candidates.keep(indexes[: int(mass.searchsorted(wanted_mass)) + 1], is_sorted=True)


class MinP(Filter):
    """Keeps the tokens that are at least p times as likely as the best."""

    @classmethod
    def build(cls, params: SamplingParams) -> Filter | None:
        return cls(params.min_p) if params.min_p else None

    def __init__(self, p: float) -> None:
        self._log_p = math.log(p)

    def apply(self, candidates: Candidates) -> None:
        candidates.keep_at_least(candidates.peak + self._log_p)
