"""Draws one of the candidates by the Gumbel-max trick, with noise that is hashed instead of taken from a generator.

Each candidate gets Gumbel noise made from the seed, the choice, the position and its own id, and the highest sum of
logit and noise wins. A small change in the logits, as another batch shape brings, then changes the result only between
two tokens that nearly tie. Seeded replies depend on every bit of this, so it must not change.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from llmrun.engine.sample.candidates import Candidates, DrawKey
from llmrun.types.logits import Indexes

_NOISE_SPAN = 41.0  # Gumbel noise made from 52 bits spans less than this
_FEW_CANDIDATES = 64  # making noise for these is quicker than looking for some to leave out

# SplitMix64's constants. numpy takes arrays without dimensions faster than it takes scalars.
_INCREMENT = np.array(0x9E3779B97F4A7C15, np.uint64)
_FIRST_SHIFT = np.array(30, np.uint64)
_FIRST_FACTOR = np.array(0xBF58476D1CE4E5B9, np.uint64)
_SECOND_SHIFT = np.array(27, np.uint64)
_SECOND_FACTOR = np.array(0x94D049BB133111EB, np.uint64)
_TO_52_BITS = np.array(12, np.uint64)


def reach(temperature: float) -> float:
    """Returns how far below the peak a logit can lie and still be drawn."""
    return _NOISE_SPAN * temperature


def draw(candidates: Candidates, temperature: float) -> int:
    """Returns a token."""
    if len(candidates.logits) > _FEW_CANDIDATES:
        candidates.keep_at_least(candidates.peak - reach(temperature))
    tokens = candidates.tokens
    if len(tokens) == 1:
        return int(tokens[0])
    scores = candidates.logits - temperature * np.log(-np.log(_uniform(tokens, candidates.key)))
    return int(tokens[scores.argmax()])


def coin(key: DrawKey) -> float:
    """Returns a number in [0, 1) that follows from the key, and is independent of the key's draw."""
    digest = hashlib.blake2b(b"coin %d %d %d" % key, digest_size=4).digest()
    return int.from_bytes(digest, "little") / 2**32


def _uniform(tokens: Indexes, key: DrawKey) -> NDArray[np.float64]:
    """Returns a number in (0, 1) for each token: the element with its id, of a SplitMix64 stream seeded by the key."""
    digest = hashlib.blake2b(b"%d %d %d" % key, digest_size=8).digest()
    state: NDArray[np.uint64] = tokens.view(np.uintp) * _INCREMENT
    state += np.frombuffer(digest, "<u8")
    state = (state ^ (state >> _FIRST_SHIFT)) * _FIRST_FACTOR
    state = (state ^ (state >> _SECOND_SHIFT)) * _SECOND_FACTOR
    return ((state >> _TO_52_BITS) + 0.5) * 2.0**-52
