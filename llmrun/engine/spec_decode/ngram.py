"""Drafts what followed the reply's last tokens elsewhere: in its prompt, in itself, or in recent requests.

Texts are strings with a character for each token, since nothing in Python searches faster than `str.rfind`.
"""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from llmrun.engine.request import Request

_LEAST_MATCH, _LONGEST_SEARCH = 2, 48
_RECENT_TOKENS = 16384  # all are searched for most tokens of fresh prose
_END = chr(sys.maxunicode)  # of a recent text; no vocabulary is that large
_HOPELESS = 0.03
# A match of n tokens is taken to break at the next with the chance b / (n + b), where b is the request's misses over
# its exposure to them. It starts out as for prose, and falls far below 1 where a reply copies.
_FIRST_MISSES, _FIRST_EXPOSURE, _KEPT_AT_A_MISS = 1.5, 0.5, 0.9


class NgramProposer:
    def __init__(self, hopeless_too: bool) -> None:
        """Leaving out tokens that have next to no chance saves time in each step."""
        self._least_chance = 0 if hopeless_too else _HOPELESS
        self._trails: dict[Request, _Trail] = {}
        self._recent = ""

    def chances(self, request: Request, most: int) -> list[float]:
        if not (trail := self._trails.get(request)):
            trail = self._trails[request] = _Trail(_text(request.tokens[:-1]))
        for token in request.tokens[len(trail.text) :]:
            trail.append(chr(token), self._recent if request.uses_others else "")
        return trail.chances(most, self._least_chance)

    def seconds(self, counts: Mapping[Request, int]) -> float:
        return 0

    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        return {request: list(map(ord, self._trails[request].ahead(count))) for request, count in counts.items()}

    def follow(self, running: Collection[Request]) -> None:
        for request in [each for each in self._trails if each not in running]:
            text = self._trails.pop(request).text
            self._recent = f"{self._recent}{text}{_text(request.tokens[len(text) :])}{_END}"[-_RECENT_TOKENS:]

    def flush(self) -> None:
        self._trails, self._recent = {}, ""


class _Trail:
    """One request's text, and where its end matches. It learns from every guess, drafted or not."""

    def __init__(self, text: str) -> None:
        self.text, self._start = text, len(text)
        self._source: str | None = None  # None is its own text
        self._at = self._length = 0  # of the next token there, and of the match
        self._misses, self._exposure = _FIRST_MISSES, _FIRST_EXPOSURE

    def append(self, token: str, recent: str) -> None:
        guess = self.ahead(1)
        self.text += token
        if guess:
            self._exposure += 1 / (self._length + self._misses / self._exposure)
        if guess == token:
            self._at, self._length = self._at + 1, self._length + 1
            return
        if guess:
            self._misses, self._exposure = self._misses * _KEPT_AT_A_MISS + 1, self._exposure * _KEPT_AT_A_MISS
        self._search(recent)

    def ahead(self, count: int) -> str:
        if not (self._length and count):
            return ""
        if self._source is not None:
            return self._source[self._at : self._at + count].partition(_END)[0]
        piece = self.text[self._at : self._at + count]
        return (piece * -(-count // len(piece)))[:count]  # a text that has caught up with its source repeats

    def chances(self, most: int, least: float) -> list[float]:
        chances, chance, fragility = list[float](), 1.0, self._misses / self._exposure
        for length in range(self._length, self._length + len(self.ahead(most))):
            if (chance := chance * length / (length + fragility)) < least and chances:
                break
            chances.append(chance)
        return chances

    def _search(self, recent: str) -> None:
        """For the longest match, and of those the latest."""
        text, best = self.text, 0
        longest = min(len(text), _LONGEST_SEARCH)
        for source in (text, recent):
            end = len(source) - 1
            while (length := max(_LEAST_MATCH, best + 1)) <= longest and (
                start := source.rfind(text[-length:], 0, end)
            ) >= 0:
                at = start + length
                while length < min(longest, at) and source[at - length - 1] == text[-length - 1]:
                    length += 1
                self._source, self._at, best, end = None if source is text else source, at, length, at - 1
        # That a prompt ends like an earlier one says little about the reply.
        self._length = min(best, len(text) - self._start)


def _text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
