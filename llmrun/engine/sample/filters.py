"""These are the sampler stages that narrow the candidates. Each keeps what its namesake in llama.cpp keeps."""

import math

import numpy as np

from llmrun.config.sampling_params import SamplingParams
from llmrun.engine.sample import gumbel
from llmrun.engine.sample.candidates import Candidates
from llmrun.engine.sample.stage import Filter
from llmrun.types.logits import top

_FIRST_NUCLEUS_GUESS = 64  # tokens
_NUCLEUS_GROWTH = 8
_LOWEST_LOGIT = float(np.finfo(np.float32).min)
_MOST_XTC_THRESHOLD = 0.5  # no two tokens can pass a higher one


class TopNSigma(Filter):
    """Keeps the tokens whose logit is within n standard deviations of the highest. Banned tokens don't count."""

    @classmethod
    def build(cls, params: SamplingParams) -> Filter | None:
        return cls(params.top_n_sigma) if params.top_n_sigma > 0 else None

    def __init__(self, n: float) -> None:
        self._n = n

    def apply(self, candidates: Candidates) -> None:
        logits = candidates.logits
        deviation = float(logits[logits > -np.inf].std(dtype=np.float64))
        candidates.keep_at_least(candidates.peak - self._n * deviation)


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


class TypicalP(Filter):
    """Keeps the tokens whose surprise is nearest to the entropy, until they hold more than the share p."""

    may_drop_best = True

    @classmethod
    def build(cls, params: SamplingParams) -> Filter | None:
        return cls(params.typical_p) if params.typical_p < 1 else None

    def __init__(self, p: float) -> None:
        self._p = p

    def apply(self, candidates: Candidates) -> None:
        candidates.keep_at_least(_LOWEST_LOGIT)  # a banned token would make the entropy NaN
        logits = candidates.logits - candidates.peak
        probabilities = np.exp(logits)
        probabilities /= probabilities.sum()
        # A token's surprise is as far from the entropy as its logit is from the expected logit.
        typicality = -np.abs(logits - (probabilities * logits).sum())
        count = _FIRST_NUCLEUS_GUESS
        while True:
            indexes = top(typicality, count)
            mass = probabilities[indexes].cumsum(dtype=np.float64)
            if mass[-1] > self._p or count >= len(logits):
                break
            count *= _NUCLEUS_GROWTH
        candidates.keep_any(indexes[: int(mass.searchsorted(self._p, side="right")) + 1], is_sorted=False)


class TopP(Filter):
    """Keeps the nucleus: the fewest tokens that hold the share p of the candidates' probability."""

    @classmethod
    def build(cls, params: SamplingParams) -> Filter | None:
        if params.top_p == 1:
            return None
        # XTC weighs all that is left, and lowers the peak.
        depth = math.inf if Xtc.build(params) else gumbel.reach(params.temperature)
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


class Xtc(Filter):
    """Excludes top choices: at a share of the positions, it drops all the likely tokens but the least likely."""

    may_drop_best = True

    @classmethod
    def build(cls, params: SamplingParams) -> Filter | None:
        is_on = params.xtc_probability > 0 and params.xtc_threshold <= _MOST_XTC_THRESHOLD
        return cls(params.xtc_probability, params.xtc_threshold) if is_on else None

    def __init__(self, probability: float, threshold: float) -> None:
        self._probability = probability
        self._threshold = threshold  # the least probability of a token that is likely

    def apply(self, candidates: Candidates) -> None:
        if gumbel.coin(candidates.key) >= self._probability:
            return
        candidates.keep_at_least(_LOWEST_LOGIT)  # a banned token would pass a threshold of 0
        weights = np.exp(candidates.logits - candidates.peak)
        likely = int(np.count_nonzero(weights >= self._threshold * weights.sum()))
        if likely > 1:
            rest = np.delete(np.arange(len(weights)), top(candidates.logits, likely - 1))
            candidates.keep_any(rest, candidates.is_sorted)
