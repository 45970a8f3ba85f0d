"""Limits a reply's reasoning to a number of tokens, and then writes the closing marker for the model.

Unlike llama.cpp's, the budget is for the whole reply, and a model that has spent it can't open its reasoning again.
"""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from llmrun.engine.tokenizer import Tokenizer
from llmrun.text.reply_parts import Part, ReplyParts
from llmrun.types.logits import Logits

Draw = Callable[[Logits], int]

_MOST_BANS = 32  # for one position. Each takes a whole draw, while all other requests wait.


class ReasoningBudget:
    """Counts one choice's tokens of reasoning, without the opening marker. Its state follows from the tokens alone."""

    def __init__(self, tokens: int, closing_marker: str, parts: ReplyParts, vocabulary: Tokenizer) -> None:
        self._tokens_left = tokens
        self._parts = parts
        self._vocabulary = vocabulary
        self._closing = vocabulary.tokenize(closing_marker)
        self._recent: collections.deque[int] = collections.deque(maxlen=len(self._closing))
        self._is_reasoning = parts.part is Part.REASONING
        self._has_given_up = False
        # This is the rest of the closing marker, once that is due.
        self.forced: Sequence[int] = self._closing if self._is_reasoning and self.is_spent else ()

    @property
    def is_spent(self) -> bool:
        return self._tokens_left <= 0

    def steer(self, logits: Logits, draw: Draw) -> Draw:
        """Returns a draw that keeps to the spent budget. A grammar may yet forbid its token, and have it draw again."""
        if not self.forced:
            return lambda allowed: self._draw_no_reasoning(allowed, draw)
        token = self.forced[0]
        logits[token] = 0  # whatever the bias says
        return lambda allowed: token if allowed[token] > -np.inf else draw(allowed)

    def accept(self, token: int, is_inside_character: bool) -> None:
        """Learns of a token, after the parts have had its text. The closing marker waits for a whole character."""
        if self._is_reasoning:
            self._tokens_left -= 1
        self._is_reasoning = self._parts.part is Part.REASONING
        self._recent.append(token)
        if not self._is_reasoning:
            self.forced = ()
        elif self.forced:
            self.forced = self.forced[1:] if token == self.forced[0] else ()
            # A grammar refuses the marker only inside a tool call, and a later try could land in an argument.
            self._has_given_up = not self.forced
        elif self.is_spent and not (is_inside_character or self._has_given_up):
            self.forced = self._rest_of_closing()

    def _rest_of_closing(self) -> Sequence[int]:
        """Returns the closing marker, less any start of it that the model has just written by itself."""
        recent = list(self._recent)
        for written in range(len(self._closing) - 1, 0, -1):
            if recent[-written:] == self._closing[:written]:
                return self._closing[written:]
        return self._closing

    def _draw_no_reasoning(self, logits: Logits, draw: Draw) -> int:
        """Bans each token that would open the reasoning. If too many would, it opens and is closed again at once."""
        for _ in range(_MOST_BANS):
            token = draw(logits)
            if not self._parts.would_reason(self._vocabulary.piece(token)[0].decode(errors="replace")):
                break
            logits[token] = -np.inf
        return token
