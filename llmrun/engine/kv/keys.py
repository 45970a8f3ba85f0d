"""Defines the keys that the prefix cache compares: one signed 64-bit number for each cell of a sequence.

Two sequences may share their first cells if those cells have the same keys. A token's key is its id. A cell that holds
anything else, such as a row of an image's embeddings, needs a negative key that is a hash of its content.
"""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Keys: TypeAlias = "array[int]"


def token_keys(tokens: Iterable[int] = ()) -> Keys:
    """Returns the keys of cells that hold these tokens."""
    return array("q", tokens)


def common_prefix(a: Keys, b: Keys) -> int:
    """Returns the number of leading keys that are equal."""
    length = min(len(a), len(b))
    if not length:
        return 0
    differs = np.frombuffer(a, np.int64, length) != np.frombuffer(b, np.int64, length)
    first = int(differs.argmax())
    return first if differs[first] else length
