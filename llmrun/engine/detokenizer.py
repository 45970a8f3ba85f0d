"""Turns a choice's tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
import collections
from collections.abc import Sequence

from llmrun.outputs import Logprob


class Detokenizer:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._released = 0  # characters
        self._logprobs: collections.deque[tuple[int, Logprob]] = collections.deque()  # by where their text starts
        self.stop: str | None = None  # that has been found

    def feed(self, data: bytes, logprob: Logprob | None, last: bool) -> tuple[str, tuple[Logprob, ...]]:
        """What may be sent now. A character that is still incomplete after the `last` token is dropped."""
        if logprob:
            self._logprobs.append((self._released + len(self._held), logprob))
        text = self._held + self._decoder.decode(data)
        if found := [(place, stop) for stop in self._stops if (place := text.find(stop)) >= 0]:
            end, self.stop = min(found)
        else:
            end = len(text) if last else self._safe_length(text)
        self._held = text[end:]
        self._released += end

        logprobs = []
        everything = last and not self.stop
        while self._logprobs and (everything or self._logprobs[0][0] < self._released):
            logprobs.append(self._logprobs.popleft()[1])
        return text[:end], tuple(logprobs)

    def _safe_length(self, text: str) -> int:
        """Up to the first place from which the text could still become a stop string."""
        end = len(text)
        for stop in self._stops:
            place = text.find(stop[0], max(0, len(text) - len(stop) + 1), end)
            while place >= 0 and not stop.startswith(text[place:]):
                place = text.find(stop[0], place + 1, end)
            if place >= 0:
                end = place
        return end
