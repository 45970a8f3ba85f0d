"""N-gram speculation, or prompt lookup, drafts what followed the reply's last tokens somewhere else.

It looks in the prompt, in the reply itself, and in recently finished requests. Texts are strings with a character for
each token, since nothing in Python searches faster than `str.rfind`.
"""

import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from llmrun.engine.request import Request
from llmrun.engine.spec_decode.proposer import Proposer

_SHORTEST_MATCH = 2  # tokens
_LONGEST_SEARCH = 48  # tokens
_RECENT_TOKENS = 16384  # all of them are searched for most tokens of fresh prose
_END_OF_TEXT = chr(sys.maxunicode)  # between recent texts; no vocabulary is that large
_HOPELESS_CHANCE = 0.03

# A match of n tokens is taken to break at the next with the chance b / (n + b). The fragility b is the request's
# misses over its exposure to them. It starts out as for prose, and falls far below 1 where a reply copies.
_FIRST_MISSES = 1.5
_FIRST_EXPOSURE = 0.5
_KEPT_AT_A_MISS = 0.9


class NgramProposer(Proposer):
    """Keeps a matcher for each running request, and the last tokens of the finished ones."""

    def __init__(self, offers_unlikely: bool) -> None:
        """Unless `offers_unlikely` is set, it offers no tokens that have next to no chance, which saves time."""
        self._least_chance = 0 if offers_unlikely else _HOPELESS_CHANCE
        self._matchers: dict[Request, _Matcher] = {}
        self._recent = ""
        self._is_hurried = False

    def chances(self, request: Request, most: int) -> list[float]:
        matcher = self._matchers.get(request)
        if not matcher:
            matcher = _Matcher(_text_of(request.tokens[:-1]))
            self._matchers[request] = matcher
        for token in request.tokens[len(matcher.text) :]:
            self._search(request, matcher)
            matcher.append(chr(token))
        if not self._is_hurried:
            self._search(request, matcher)
        return matcher.chances(most, self._least_chance)

    def prepare(self, is_hurried: bool) -> None:
        """A search that waits for this gives its first draft one token later, if that token goes on with the match."""
        self._is_hurried = is_hurried
        for request, matcher in self._matchers.items():
            self._search(request, matcher)

    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, Sequence[int]]:
        drafts = {}
        for request, count in counts.items():
            drafts[request] = list(map(ord, self._matchers[request].continuation(count)))
        return drafts

    def update(self, running: Collection[Request]) -> None:
        for request in [each for each in self._matchers if each not in running]:
            seen = self._matchers.pop(request).text
            text = seen + _text_of(request.tokens[len(seen) :])
            self._recent = (self._recent + text + _END_OF_TEXT)[-_RECENT_TOKENS:]

    def flush(self) -> None:
        self._matchers = {}
        self._recent = ""

    def _search(self, request: Request, matcher: "_Matcher") -> None:
        if matcher.needs_search:
            matcher.search(self._recent if request.cache_prompt else "")


class _Matcher:
    """Holds one request's text, and the place that its end matches. It learns from every guess, drafted or not."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.needs_search = False
        self._first_length = len(text)
        self._source: str | None = None  # the text that the match is in; None is the request's own
        self._next = 0  # the index in the source of the token after the match
        self._match_length = 0
        self._misses = _FIRST_MISSES
        self._exposure = _FIRST_EXPOSURE

    def append(self, token: str) -> None:
        """Extends the match by the token. If the token breaks it, there is none until the next `search`."""
        guess = self.continuation(1)
        self.text += token
        if guess:
            self._exposure += 1 / (self._match_length + self._misses / self._exposure)
        if guess == token:
            self._next += 1
            self._match_length += 1
            return
        if guess:
            self._misses = self._misses * _KEPT_AT_A_MISS + 1
            self._exposure *= _KEPT_AT_A_MISS
        self._match_length = 0
        self.needs_search = True

    def continuation(self, count: int) -> str:
        """Returns up to that many of the tokens that follow the match."""
        if not (self._match_length and count):
            return ""
        if self._source is not None:
            return self._source[self._next : self._next + count].partition(_END_OF_TEXT)[0]
        piece = self.text[self._next : self._next + count]
        repeats = math.ceil(count / len(piece))  # a text that has caught up with its source goes on repeating itself
        return (piece * repeats)[:count]

    def chances(self, most: int, least_chance: float) -> list[float]:
        """Returns the chances of the continuation's tokens. Those after the first are at least `least_chance`."""
        chances: list[float] = []
        chance = 1.0
        fragility = self._misses / self._exposure
        for length in range(self._match_length, self._match_length + len(self.continuation(most))):
            chance = chance * length / (length + fragility)
            if chances and chance < least_chance:
                break
            chances.append(chance)
        return chances

    def search(self, recent: str) -> None:
        """Finds the longest match for the text's end, and of several such the latest."""
        self.needs_search = False
        text = self.text
        longest = min(len(text), _LONGEST_SEARCH)
        best = 0
        for source in (text, recent):
            search_end = len(source) - 1  # a token must follow the match
            while (length := max(_SHORTEST_MATCH, best + 1)) <= longest:
                start = source.rfind(text[-length:], 0, search_end)
                if start < 0:
                    break
                end = start + length
                while length < min(longest, end) and source[end - length - 1] == text[-length - 1]:
                    length += 1
                best = length
                self._source = None if source is text else source
                self._next = end
                search_end = end - 1
        # That a prompt ends like an earlier one says little about the reply.
        self._match_length = min(best, len(text) - self._first_length)


def _text_of(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
