"""Holds the tokens that may still be drawn, like llama.cpp's `llama_token_data_array`."""

from typing import TypeAlias

import numpy as np

from llmrun.types.logits import Indexes, Logits, top

DrawKey: TypeAlias = tuple[int, int, int]  # the seed, the choice and the position, which are the only source of chance


class Candidates:
    """Starts as a whole row of logits, which it neither copies nor changes, and shrinks as the filters run."""

    def __init__(self, logits: Logits, peak: float, key: DrawKey) -> None:
        self.logits = logits  # of the candidates that are left
        self.peak = peak  # the highest of them
        self.key = key
        self.is_sorted = False  # whether the highest logit comes first, and so on down
        self._tokens: Indexes | None = None  # None while they are the whole vocabulary

    @property
    def tokens(self) -> Indexes:
        return np.arange(len(self.logits)) if self._tokens is None else self._tokens

    def keep(self, indexes: Indexes, is_sorted: bool) -> None:
        """Keeps the candidates at these indexes of `logits`, in that order."""
        self.logits = self.logits[indexes]
        self._tokens = indexes if self._tokens is None else self._tokens[indexes]
        self.is_sorted = is_sorted

    def keep_any(self, indexes: Indexes, is_sorted: bool) -> None:
        """Does what `keep` does, for indexes that may lack the best candidate."""
        self.keep(indexes, is_sorted)
        self.peak = float(self.logits.max())

    def replace_with(self, token: int) -> None:
        """Makes this token the only candidate, whether or not it was one."""
        self.logits = np.array([self.peak], np.float32)
        self._tokens = np.array([token], np.intp)

    def keep_top(self, count: int) -> None:
        """Keeps that many of the likeliest, and sorts them."""
        if self.is_sorted:
            self._tokens = self.tokens[:count]
            self.logits = self.logits[:count]
        else:
            self.keep(top(self.logits, count), is_sorted=True)

    def keep_at_least(self, floor: float) -> None:
        """Keeps those whose logit is not below the floor."""
        self.keep((self.logits >= floor).nonzero()[0], self.is_sorted)
