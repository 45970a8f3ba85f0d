"""Holds a reply to a grammar, token by token, with llguidance.

Grammars work on text. The engine passes on the control tokens that a request names as markers, and hides the others
from both the grammar and the parent, so the parent's parser meets only what the grammar allows.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from llmrun.errors import ArgumentError
from llmrun.types.logits import Logits

_MOST_ERROR_CHARACTERS = 400


class RedrawTokens(NamedTuple):
    """Holds the tokens that steer a tool call after a forbidden draw."""

    spaces: list[int]  # these are avoided
    ends: list[int]  # these are taken if the reply may end. There are none where it could go on with text.


class GrammarMatcher:
    """One choice's place in its grammar. It sees the same text that the parent will see.

    A tool call's grammar leaves much to the model, and `usual` is a narrower one. While the reply keeps to that, it
    gives the tokens to draft, and the tokens that may replace a forbidden draw. Once the reply has left it, any token
    but white space may. A reply that may hold only calls ends where the model wants text after one.
    """

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        hidden_tokens: frozenset[int],
        usual: llguidance.LLMatcher | None = None,
        redraw_tokens: RedrawTokens | None = None,
    ) -> None:
        self._matcher = matcher
        self._hidden_tokens = hidden_tokens
        self._usual = usual if usual and not usual.is_error() else None
        self._redraw_tokens = redraw_tokens
        self._forced: list[int] | None = None  # None until it has been worked out for this place
        self._expected: Sequence[int] | None = None  # likewise
        self._last_was_hidden = False

    def copy(self) -> "GrammarMatcher":
        """Returns an independent matcher. It is meant for one that has accepted no token yet."""
        usual = self._usual.deep_copy() if self._usual else None
        return GrammarMatcher(self._matcher.deep_copy(), self._hidden_tokens, usual, self._redraw_tokens)

    @property
    def forced(self) -> Sequence[int]:
        """Returns the next tokens, as far as the grammar leaves no choice."""
        if self._forced is None:
            self._forced = self._forced_by(self._matcher)
        return self._forced

    @property
    def expected(self) -> Sequence[int]:
        """Returns the next tokens, as far as they are forced or the usual spelling leaves no choice."""
        if self._expected is None:
            forced = self.forced
            usual = self._forced_by(self._usual) if self._usual else []
            self._expected = usual if usual[: len(forced)] == forced else forced
        return self._expected

    def choose(self, logits: Logits, draw: Callable[[Logits], int]) -> int:
        """Returns a token that the grammar allows. It may change the logits.

        Most draws are allowed as they are, and checking one token is far quicker than checking the whole vocabulary.
        """
        if self.forced:
            return self.forced[0]
        token = draw(logits)
        if self.allows(token):
            return token
        np.putmask(logits, self._banned(len(logits)), -np.inf)
        self._ban_detours(logits)
        return draw(logits)

    def accept(self, token: int) -> None:
        """Moves on past a token, and raises ArgumentError if the grammar fails on it."""
        self._last_was_hidden = token in self._hidden_tokens
        if self._last_was_hidden:
            return
        forced = self._forced
        self._forced = None
        self._expected = None
        self._matcher.consume_token(token)
        self._check()
        if self._usual and not self._usual.try_consume_tokens([token]):
            self._usual = None
        if forced and len(forced) > 1 and forced[0] == token:
            self._forced = forced[1:]

    def _forced_by(self, matcher: llguidance.LLMatcher) -> list[int]:
        # A text may spell a control token that would be hidden. It must then be written in smaller ones.
        return list(itertools.takewhile(lambda token: token not in self._hidden_tokens, matcher.compute_ff_tokens()))

    def allows(self, token: int) -> bool:
        if token in self._hidden_tokens:  # one may pass, such as Llama's before a call, but no run of them
            return not self._last_was_hidden
        return bool(self._matcher.validate_tokens([token]))

    def _ban_detours(self, logits: Logits) -> None:
        """Keeps a model that can't have its choice from filling a call with all that is optional, if it has another."""
        if not (tokens := self._redraw_tokens):
            return
        if tokens.ends and (self._usual or self._matcher).is_accepting():
            detours = np.ones(len(logits), bool)
            detours[tokens.ends] = False
        elif self._usual:
            detours = _banned_by(self._usual, len(logits))
        else:
            detours = np.zeros(len(logits), bool)
            detours[tokens.spaces] = True
        if np.any((logits > -np.inf) & ~detours):
            np.putmask(logits, detours, -np.inf)

    def _banned(self, vocabulary_size: int) -> NDArray[np.bool_]:
        banned = _banned_by(self._matcher, vocabulary_size)
        self._check()
        banned[list(self._hidden_tokens)] = True
        if banned.all():  # llguidance's mask has nothing but a hidden token that it would force
            banned = np.array([not self._matcher.validate_tokens([token]) for token in range(vocabulary_size)])
            banned[list(self._hidden_tokens)] = True
        return banned

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = brief_error(self._matcher.get_error())
            raise ArgumentError(f"The grammar failed in mid-reply: {reason}. Simplify it.")


def _banned_by(matcher: llguidance.LLMatcher, vocabulary_size: int) -> NDArray[np.bool_]:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return ~np.unpackbits(bits, count=vocabulary_size, bitorder="little").view(bool)


def is_marker(data: bytes, markers: Sequence[str]) -> bool:
    """Tells whether a control token with these bytes is part of a marker, and so counts as text."""
    text = data.decode(errors="replace")
    return bool(text) and any(text in marker for marker in markers)


def brief_error(error: str) -> str:
    """Returns llguidance's message on one line, without its listing of the grammar, most of which llmrun wrote."""
    lines = [line for line in error.splitlines() if not re.match(r"\s*(\d+ )?\|", line)]
    without_place = re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines))
    return " ".join(without_place.split())[:_MOST_ERROR_CHARACTERS].rstrip(".")
