"""Follows a reply through its parts, so that stop strings see only its answer and a budget counts only its reasoning.

The parent's parser makes the same cuts, but only as its caller reads, which is too late to steer or end the reply.
"""

import enum
from collections.abc import Iterator

from llmrun.engine.protocol import ReplyOutline

_AMBIGUOUS_CHARACTERS = 2  # so short a start of the opening marker, such as "<t", begins calls and answers too


class Part(enum.Enum):
    """Says where a reply is."""

    BETWEEN = enum.auto()  # at its start or after a marker, with only white space since
    REASONING = enum.auto()
    ANSWER = enum.auto()
    CALLS = enum.auto()  # from the first tool call to the end of the reply


class ReplyParts:
    """Splits one choice's text. It holds back what may yet become a marker, so the cuts between tokens don't matter."""

    def __init__(self, outline: ReplyOutline) -> None:
        self._outline = outline
        self.part = Part.REASONING if outline.is_reasoning else Part.BETWEEN
        self._held = ""
        self._follows_marker = False
        self._may_reason = bool(outline.reasoning_open)

    def feed(self, piece: str, last: bool) -> Iterator[tuple[str, bool]]:
        """Takes the next piece, and yields the stretches of text that are now certain, each with whether it is answer.

        Markers are not answer, and neither is the white space after one. After the `last`, nothing is held.
        """
        self._held += piece
        while self._held:
            part = self.part
            at, marker = self._next_marker(last)
            if part is Part.BETWEEN and marker is None:
                self.part = Part.ANSWER
                self._may_reason = self._outline.reopens
                if self._follows_marker:
                    yield self._take(at), False
                continue
            if part is Part.BETWEEN and not marker:
                return
            if at:
                yield self._take(at), part is Part.ANSWER
            if not marker:
                return
            self._enter(marker)
            yield self._take(len(marker)), False

    def would_reason(self, piece: str) -> bool:
        """Tells whether with this piece the text begins the opening marker, and can no longer become another."""
        if self.part is not Part.BETWEEN or not self._may_reason:
            return False
        outline = self._outline
        text = (self._held + piece).lstrip()
        if len(text) <= _AMBIGUOUS_CHARACTERS:
            return False
        others = (outline.reasoning_close, outline.text_lead, *outline.ignored_markers)
        begins_opening = text.startswith(outline.reasoning_open) or outline.reasoning_open.startswith(text)
        return begins_opening and not any(marker.startswith(text) for marker in others)

    def _next_marker(self, last: bool) -> tuple[int, str | None]:
        """Returns where the first marker in the held text starts, and the longest one there.

        The marker is empty where one may still be under way, and None where there is none. Between parts, only the
        place after the white space counts.
        """
        text = self._held
        markers = self._markers()
        end = len(text) - len(text.lstrip()) if self.part is Part.BETWEEN else len(text)
        for at in [end] if self.part is Part.BETWEEN else range(end):
            rest = text[at:]
            if not last and any(marker.startswith(rest) and marker != rest for marker in markers):
                return at, ""
            if rest.startswith(markers):
                return at, max((marker for marker in markers if rest.startswith(marker)), key=len)
        return end, None

    def _markers(self) -> tuple[str, ...]:
        """Returns those that count in the present part."""
        outline = self._outline
        markers: tuple[str, ...] = ()
        if self.part is Part.BETWEEN:
            reasoning = (outline.reasoning_open, outline.reasoning_close) if self._may_reason else ()
            markers = (*reasoning, outline.text_lead, *outline.ignored_markers, *outline.call_starts)
        elif self.part is Part.REASONING:
            markers = (outline.reasoning_close, *(outline.reasoning_call_starts if outline.is_free else ()))
        elif self.part is Part.ANSWER:
            markers = (*outline.ignored_markers, *(outline.call_starts if outline.is_free else ()))
        return tuple(filter(None, markers))

    def _enter(self, marker: str) -> None:
        outline = self._outline
        self._follows_marker = True
        if marker == outline.reasoning_open:
            self.part = Part.REASONING
        elif marker in outline.call_starts or marker in outline.reasoning_call_starts:
            self.part = Part.CALLS
        else:
            self.part = Part.BETWEEN

    def _take(self, length: int) -> str:
        text = self._held[:length]
        self._held = self._held[length:]
        return text
