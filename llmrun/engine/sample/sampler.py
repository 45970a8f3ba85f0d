"""Draws a token from a row of logits: top-k, top-p, min-p, then temperature."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from llmrun.config.sampling_params import SamplingParams
from llmrun.errors import EngineError
from llmrun.types.batch import Logits

Ids = NDArray[np.intp]

_LANES = 1024
_MIX = tuple(np.uint64(each) for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_SHIFTS = tuple(np.uint64(each) for each in (30, 27, 12))
# Gumbel noise made from 52 bits spans less than this, so a token that is further behind can't be drawn.
_NOISE_SPAN = 41.0


def draw(logits: Logits, sampling: SamplingParams, key: tuple[int, int, int]) -> int:
    """`key` is (seed, choice, position), and the only source of chance.

    Each candidate gets Gumbel noise hashed from the key and its own id, and the highest sum wins. A small change
    in the logits, as another batch shape brings, then changes the result only between two that nearly tie.
    """
    best = int(logits.argmax())
    peak = float(logits[best])
    if not math.isfinite(peak):
        raise EngineError(
            "No token can be drawn: the logits are not finite. Either logit_bias bans them all, or the weights are "
            "damaged and need fetching again."
        )
    if sampling.temperature == 0:
        return best
    ids = candidates(logits, peak, sampling)
    if len(ids) == 1:
        return int(ids[0])
    scores = logits[ids] - sampling.temperature * np.log(-np.log(_uniform(ids, key)))
    return int(ids[scores.argmax()])


def candidates(logits: Logits, peak: float, sampling: SamplingParams) -> Ids:
    floor = peak - _NOISE_SPAN * sampling.temperature
    if sampling.min_p:
        floor = max(floor, peak + math.log(sampling.min_p))
    floor = float(np.float32(floor))
    has_top_k = 0 < sampling.top_k < len(logits)
    if not has_top_k and sampling.top_p == 1:
        return np.flatnonzero(logits >= floor)

    if has_top_k:
        ids = top(logits, sampling.top_k)
        values = logits[ids]
        mass = np.exp(values - peak).cumsum()
        wanted = sampling.top_p * mass[-1]
    else:
        # Sorting the whole vocabulary is slow, and the nucleus is nearly always small.
        wanted, count = sampling.top_p * float(np.exp(logits - peak).sum()), 64
        while True:
            ids = top(logits, count)
            values = logits[ids]
            mass = np.exp(values - peak).cumsum(dtype=np.float64)
            if mass[-1] >= wanted or values[-1] < floor or count >= len(logits):
                break
            count *= 8
    kept = int(np.count_nonzero(values >= floor))
    return ids[: min(kept, int(mass.searchsorted(wanted)) + 1) if sampling.top_p < 1 else kept]


def top(logits: Logits, count: int) -> Ids:
    """The ids of the `count` highest logits, highest first."""
    if count <= _LANES // 2 and len(logits) >= 4 * _LANES:
        # The count-th highest of the lanes' maxima is a floor for the answer, and costs one vectorised pass to find.
        maxima = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
        maxima.partition(-count)
        floor = maxima[-count]
    else:
        floor = np.partition(logits, -count)[-count] if count < len(logits) else -np.inf
    ids: Ids = (logits >= floor).nonzero()[0]
    order: Ids = (-logits[ids]).argsort(kind="stable")
    return ids[order[:count]]


def _uniform(ids: Ids, key: tuple[int, int, int]) -> NDArray[np.float64]:
    """In (0, 1): element `id` of a SplitMix64 stream seeded from the key."""
    state: NDArray[np.uint64] = ids.astype(np.uint64) * _MIX[0]
    state += np.uint64(int.from_bytes(hashlib.blake2b(b"%d %d %d" % key, digest_size=8).digest(), "little"))
    state = (state ^ (state >> _SHIFTS[0])) * _MIX[1]
    state = (state ^ (state >> _SHIFTS[1])) * _MIX[2]
    return ((state >> _SHIFTS[2]) + 0.5) * 2.0**-52
