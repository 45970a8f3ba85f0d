"""Splits a reply, as it arrives, into its reasoning, its text and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llmrun.chat.reasoning import ReasoningFormat
from llmrun.chat.tool_calls.call_format import CallFormat
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.tool_parser import ToolParser
from llmrun.outputs import ToolCallPiece


@dataclass(frozen=True)
class Outline:
    """Describes what one reply may hold. Its grammar and its parser both follow from this, and so they agree."""

    reasoning: ReasoningFormat | None = None
    is_reasoning: bool = False  # the prompt has opened the reasoning, so the reply starts inside it
    text_lead: str = ""  # a marker that the model writes before its answer
    ignored_markers: tuple[str, ...] = ()  # these are dropped wherever they occur in the answer
    formats: tuple[CallFormat, ...] = ()
    tools: tuple[Tool, ...] = ()  # those that may be called
    parallel: bool = True  # there may be several calls
    is_free: bool = True  # the answer may be any text, and have calls after it

    @property
    def call_starts(self) -> tuple[str, ...]:
        """Returns the plain texts with which the model usually begins a tool call."""
        return tuple(format.plain_lead for format in self.formats)

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns the fixed texts that the parser looks for. The engine must pass on the control tokens in them."""
        reasoning = (self.reasoning.open, self.reasoning.close) if self.reasoning else ()
        calls = (text for format in self.formats for text in format.texts)
        return tuple(filter(None, (*reasoning, self.text_lead, *self.ignored_markers, *calls)))


@dataclass
class ParsedDelta:
    """Holds what one piece of a reply adds to its reasoning, its text and its tool calls."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallPiece] = field(default_factory=list)


class OutputParser:
    """Parses one choice of one reply, for one thread at a time.

    The result doesn't depend on how the text is cut into pieces: whatever may yet become a marker is held back. From
    the first tool call on, the rest of the reply goes to a `ToolParser`.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._pending = ""  # text that has come, and has not been given out
        self._is_reasoning = outline.is_reasoning
        self._may_reason = bool(outline.reasoning)  # until the answer has begun
        self._is_at_start = True  # of the reasoning, or of a stretch of the answer
        self._follows_marker = outline.is_reasoning
        self._formats_by_trigger = {format.trigger: format for format in outline.formats}
        self._tool_parser: ToolParser | None = None

    @property
    def has_called(self) -> bool:
        """Returns whether the reply so far ends with a complete tool call."""
        return bool(self._tool_parser and self._tool_parser.is_call_complete)

    def feed(self, text: str, finish_reason: str | None = None) -> ParsedDelta:
        """Takes the next piece of the reply, and returns what is now certain. The last piece has a finish reason."""
        delta = ParsedDelta()
        self._pending += text
        while not self._tool_parser and self._read_to_marker(delta, is_last=bool(finish_reason)):
            pass
        if self._tool_parser:
            delta.calls = self._tool_parser.feed(self._pending, is_last=finish_reason == "stop")
            self._pending = ""
        return delta

    def _read_to_marker(self, delta: ParsedDelta, is_last: bool) -> bool:
        """Adds the text before the next marker to the delta, and returns whether there was a marker.

        White space beside a marker is not text, so trailing space is held back until more text follows.
        """
        pending = self._pending
        only_at_start, anywhere = self._expected_markers()
        start = len(pending) - len(pending.lstrip()) if self._is_at_start else None
        at, marker = _find_marker(pending, only_at_start, anywhere, start, is_last)
        ends_answer = is_last and not marker and not self._is_reasoning
        text = pending[:at] if ends_answer else pending[:at].rstrip()
        self._pending = pending[at:] if marker else pending[len(text) :]
        if self._is_at_start and self._follows_marker:
            text = text.lstrip()
        if text:
            self._is_at_start = False
            if self._is_reasoning:
                delta.reasoning += text
            else:
                delta.text += text
                self._may_reason = False
        if marker:
            self._enter(marker)
        return bool(marker)

    def _enter(self, marker: str) -> None:
        """Begins the part of the reply that the marker opens. The pending text starts with the marker."""
        for format in self._outline.formats:
            if marker in (format.trigger, format.plain_lead):
                self._tool_parser = ToolParser(format, self._outline.tools)  # which reads the lead itself
                return
        reasoning = self._outline.reasoning
        self._is_reasoning = bool(reasoning and marker == reasoning.open)
        self._pending = self._pending[len(marker) :]
        self._is_at_start = True
        self._follows_marker = True

    def _expected_markers(self) -> tuple[list[str], list[str]]:
        """Returns the markers that count only at a start, and those that count anywhere."""
        outline = self._outline
        reasoning = outline.reasoning
        formats = self._formats_by_trigger
        unanchored = [trigger for trigger, format in formats.items() if outline.is_free and not format.is_anchored]
        if reasoning and self._is_reasoning:
            return [], [*(formats[trigger].plain_lead for trigger in unanchored), reasoning.close]
        only_at_start = [*formats, outline.text_lead]
        if reasoning and self._may_reason:
            only_at_start += [reasoning.open, reasoning.close]
        return list(filter(None, only_at_start)), [*unanchored, *outline.ignored_markers]


def _find_marker(
    text: str, only_at_start: Sequence[str], anywhere: Sequence[str], start: int | None, is_last: bool
) -> tuple[int, str]:
    """Returns the index of the first marker, and the longest marker there.

    Without one, it returns the index from which the text may yet become a marker, and an empty string.
    """
    initials = {each[0] for each in anywhere}
    for at, character in enumerate(text):
        if at == start or character in initials:
            markers = [*anywhere, *only_at_start] if at == start else anywhere
            if not is_last and any(len(text) - at < len(each) and each.startswith(text[at:]) for each in markers):
                return at, ""
            if found := [each for each in markers if text.startswith(each, at)]:
                return at, max(found, key=len)
    return len(text), ""
