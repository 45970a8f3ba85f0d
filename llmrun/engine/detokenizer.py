"""Turns a choice's tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
import collections

from llmrun.engine.stop_strings import StopStrings
from llmrun.outputs import Logprob
from llmrun.text.reply_parts import Part, ReplyParts

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes one choice's bytes as they come. A token's logprob is sent only with the start of the token's text."""

    def __init__(self, stop_strings: StopStrings, parts: ReplyParts | None = None) -> None:
        self._stop_strings = stop_strings
        self._parts = parts  # without these, all of the text is answer
        self.is_inside_character = False  # whether valid text so far ends with only the first bytes of one
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoded_characters = 0
        self._sent_characters = 0
        self._logprobs: collections.deque[tuple[int, Logprob]] = collections.deque()  # with where their text starts

    def feed(self, data: bytes, logprob: Logprob | None, last: bool) -> tuple[str, tuple[Logprob, ...]]:
        """Takes a token, and returns what may be sent now. A character still incomplete after the `last` is dropped."""
        if logprob:
            self._logprobs.append((self._decoded_characters, logprob))
        piece = self._decoder.decode(data)
        self._decoded_characters += len(piece)
        if self._parts:
            self.is_inside_character = bool(self._decoder.getstate()[0]) and _REPLACEMENT not in piece
            text = self._stop_in_answer(self._parts, piece, last)
        else:
            text = self._stop_strings.feed(piece, last)
        self._sent_characters += len(text)

        logprobs = []
        sends_all = last and not self._stop_strings.found
        while self._logprobs and (sends_all or self._logprobs[0][0] < self._sent_characters):
            logprobs.append(self._logprobs.popleft()[1])
        return text, tuple(logprobs)

    def _stop_in_answer(self, parts: ReplyParts, piece: str, last: bool) -> str:
        """Shows the stop strings only the answer and markers. What they hold of the answer is let go at its end."""
        text = ""
        for stretch, part in parts.feed(piece, last):
            if part is Part.ANSWER:
                text += self._stop_strings.feed(stretch, last=False)
            else:
                text += self._stop_strings.feed("", last=True)
                is_marker = part is Part.BETWEEN and not stretch.isspace()
                text += self._stop_strings.feed_marker(stretch) if is_marker else stretch
            if self._stop_strings.found:
                return text
        return text + self._stop_strings.feed("", last)
