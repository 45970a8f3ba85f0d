"""Follows a reply through its reasoning, its answer and its tool calls.

The engine does so for stop strings and the reasoning budget, and the user's process for the reply that it gives out.
"""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llmrun.text import patterns

_AMBIGUOUS_CHARACTERS = 2  # so short a start of the opening marker, such as "<t", begins calls and answers too


@dataclass(frozen=True)
class ReplyOutline:
    """Holds what stands between the parts of a reply. An empty marker is one that it lacks."""

    reasoning_open: str = ""
    reasoning_close: str = ""
    is_reasoning: bool = False  # the reply starts inside its reasoning
    reopens: bool = False  # reasoning may follow a part of the answer too
    text_lead: str = ""  # stands before the answer
    ignored_markers: tuple[str, ...] = ()  # these stand between the parts of an answer
    # The patterns that begin a tool call in each place.
    call_in_reasoning: str = patterns.NEVER
    call_at_start: str = patterns.NEVER  # of the reply, or after its reasoning or a call
    call_in_answer: str = patterns.NEVER
    is_free: bool = True  # the answer may be any text. Otherwise a call may start after any marker.


class Part(enum.Enum):
    """Says where a reply is."""

    BETWEEN = enum.auto()  # at its start or after a marker, with only white space since
    REASONING = enum.auto()
    ANSWER = enum.auto()
    CALLS = enum.auto()  # from the start of a tool call to the end of the reply, or until `end_calls`


class ReplyParts:
    """Splits one choice's text. It holds back what may yet become a marker, so the cuts between tokens don't matter."""

    def __init__(self, outline: ReplyOutline) -> None:
        self._outline = outline
        self.part = Part.REASONING if outline.is_reasoning else Part.BETWEEN
        self._part_after_calls = Part.BETWEEN
        self._held = ""
        self._follows_marker = False
        self._may_reason = bool(outline.reasoning_open)
        self._may_start_with_call = True
        self._in_reasoning = _pattern(outline.call_in_reasoning, [outline.reasoning_close])
        self._in_answer = _pattern(outline.call_in_answer, outline.ignored_markers)

    def feed(self, piece: str, last: bool) -> Iterator[tuple[str, Part]]:
        """Takes the next piece, and yields the stretches of text that are now certain, each with its part.

        A marker is BETWEEN, and so is white space between it and the answer. After the `last`, nothing is held.
        """
        self._held += piece
        while self._held and self.part is not Part.CALLS:
            part = self.part
            at, match = self._match_between(last) if part is Part.BETWEEN else self._first_match(last)
            if part is Part.BETWEEN and not match:
                if at < 0:
                    return
                self.part = Part.ANSWER
                self._may_reason = self._outline.reopens
                if self._follows_marker and at:
                    yield self._take(at), Part.BETWEEN
                continue
            if at:
                yield self._take(at), part
            if not match:
                return
            if match["call"] is not None:
                self._part_after_calls = Part.REASONING if part is Part.REASONING else Part.BETWEEN
                self.part = Part.CALLS
            else:
                self._enter(match[0])
                yield self._take(len(match[0])), Part.BETWEEN
        if self._held:
            yield self._take(len(self._held)), Part.CALLS

    def end_calls(self) -> None:
        """Learns that the calls are over, so that the next piece is text again."""
        self.part = self._part_after_calls
        self._follows_marker = True
        self._may_reason = bool(self._outline.reasoning_open)
        self._may_start_with_call = True

    def would_reason(self, piece: str) -> bool:
        """Tells whether with this piece the text begins the opening marker, and can no longer become another."""
        if self.part is not Part.BETWEEN or not self._may_reason:
            return False
        outline = self._outline
        text = (self._held + piece).lstrip()
        if len(text) <= _AMBIGUOUS_CHARACTERS:
            return False
        markers = (outline.reasoning_close, outline.text_lead, *outline.ignored_markers)
        others = [each for each in markers if not each.startswith(outline.reasoning_open)]
        begins_opening = text.startswith(outline.reasoning_open) or outline.reasoning_open.startswith(text)
        return begins_opening and not any(marker.startswith(text) for marker in others)

    def _match_between(self, last: bool) -> tuple[int, patterns.Match | None]:
        """Returns the index after the white space and any marker or call there, or -1 until that is known."""
        outline = self._outline
        calls = (outline.call_at_start if self._may_start_with_call else patterns.NEVER, outline.call_in_answer)
        reasoning = (outline.reasoning_open, outline.reasoning_close) if self._may_reason else ()
        pattern = _pattern("|".join(calls), (*reasoning, outline.text_lead, *outline.ignored_markers))
        at = len(self._held) - len(self._held.lstrip())
        if not last and (at == len(self._held) or patterns.is_undecided(pattern, self._held, at)):
            return -1, None
        return at, patterns.match(pattern, self._held, at)

    def _first_match(self, last: bool) -> tuple[int, patterns.Match | None]:
        """Returns the index of the first marker or call and its match, or else how much of the text can't be in one."""
        return patterns.first_match(
            self._in_reasoning if self.part is Part.REASONING else self._in_answer, self._held, last
        )

    def _enter(self, marker: str) -> None:
        outline = self._outline
        self.part = Part.REASONING if marker == outline.reasoning_open else Part.BETWEEN
        self._follows_marker = True
        self._may_start_with_call = marker == outline.reasoning_close or not outline.is_free

    def _take(self, length: int) -> str:
        text = self._held[:length]
        self._held = self._held[length:]
        return text


def _pattern(call: str, markers: Iterable[str]) -> str:
    """Returns a pattern for the start of a call, which it prefers, or else for the longest of the markers."""
    return f"(?P<call>{call})|{patterns.any_text_of(filter(None, markers))}"
