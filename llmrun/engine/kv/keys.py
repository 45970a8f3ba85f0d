"""Defines the keys that the prefix cache compares: one signed 64-bit number for each cell of a sequence.

Two sequences may share their first cells if those cells have the same keys. A token's key is its id. A cell that holds
a row of an image's embeddings has a negative key, which is a hash of its content.
"""

import hashlib
from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Keys: TypeAlias = "array[int]"


def token_keys(tokens: Iterable[int] = ()) -> Keys:
    """Returns the keys of cells that hold these tokens."""
    return array("q", tokens)


def image_keys(content: str, cells: int) -> Keys:
    """Returns the keys of the cells of an image's chunk. `content` must name all that its rows depend on."""
    first = int.from_bytes(hashlib.sha256(content.encode()).digest()[:8]) >> 2
    return array("q", range(-1 - first, -1 - first - cells, -1))


def outside_images(keys: Keys, length: int) -> int:
    """Returns a length below that of the keys, or else the start of the image's chunk that it would cut in two."""
    while length > 0 and keys[length] < 0 and keys[length - 1] == keys[length] + 1:
        length -= 1
    return length


def count_image_cells(keys: Keys) -> int:
    return int(np.count_nonzero(np.asarray(keys) < 0))


def common_prefix(a: Keys, b: Keys) -> int:
    """Returns the number of leading keys that are equal."""
    length = min(len(a), len(b))
    if not length:
        return 0
    differs = np.frombuffer(a, np.int64, length) != np.frombuffer(b, np.int64, length)
    first = int(differs.argmax())
    return first if differs[first] else length
