"""Holds a growing list of token ids that numpy can index with, without a copy."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class TokenHistory:
    """`tokens` is a view of the ids so far. `append` replaces it, so it must be read anew after each."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self._buffer = np.zeros(len(tokens) + 64, np.intp)
        self._buffer[: len(tokens)] = tokens
        self.tokens: NDArray[np.intp] = self._buffer[: len(tokens)]

    def append(self, token: int) -> None:
        length = len(self.tokens)
        if length == len(self._buffer):
            self._buffer = np.concatenate((self._buffer, self._buffer))
        self._buffer[length] = token
        self.tokens = self._buffer[: length + 1]
