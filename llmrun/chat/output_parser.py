"""Splits a reply, as it arrives, into its reasoning, its text and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llmrun.chat.reasoning import Reasoning
from llmrun.chat.tool_calls.call_format import CallFormat
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.tool_parser import ToolParser
from llmrun.outputs import ToolCallPiece


@dataclass(frozen=True)
class Outline:
    """What a reply may hold. Its grammar and its reader both follow from this."""

    reasoning: Reasoning | None = None
    is_reasoning: bool = False  # the prompt has opened it
    text_lead: str = ""
    noise: tuple[str, ...] = ()
    formats: tuple[CallFormat, ...] = ()
    tools: tuple[Tool, ...] = ()
    parallel: bool = True
    is_free: bool = True  # it may be any text, and have calls after that

    @property
    def markers(self) -> tuple[str, ...]:
        """The control tokens in these must reach the reader."""
        reasoning = (self.reasoning.open, self.reasoning.close) if self.reasoning else ()
        calls = (text for format in self.formats for text in format.texts)
        return tuple(filter(None, (*reasoning, self.text_lead, *self.noise, *calls)))


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallPiece] = field(default_factory=list)


class OutputParser:
    def __init__(self, outline: Outline) -> None:
        self._outline, self._held = outline, ""
        self._is_reasoning, self._may_reason = outline.is_reasoning, bool(outline.reasoning)
        self._is_at_start = True  # of the reasoning, or of a stretch of the answer
        self._trims = outline.is_reasoning
        self._triggers = {format.trigger: format for format in outline.formats}
        self._calls: ToolParser | None = None

    @property
    def has_called(self) -> bool:
        return bool(self._calls and self._calls.is_whole)

    def feed(self, text: str, finish_reason: str | None = None) -> Parts:
        parts, self._held = Parts(), self._held + text
        while not self._calls and self._read(parts, is_last=bool(finish_reason)):
            pass
        if self._calls:
            parts.calls, self._held = self._calls.feed(self._held, finish_reason == "stop"), ""
        return parts

    def _read(self, parts: Parts, is_last: bool) -> bool:
        """Up to the next marker, and says whether there was one. Space beside a marker is not text."""
        held, (first, anywhere) = self._held, self._expected()
        start = len(held) - len(held.lstrip())
        at, marker = _find(held, first, anywhere, start if self._is_at_start else -1, is_last)
        is_bare_end = is_last and not marker and not self._is_reasoning
        text = held[:at] if is_bare_end else held[:at].rstrip()
        self._held = held[at:] if marker else held[len(text) :]
        if text := text.lstrip() if self._is_at_start and self._trims else text:
            self._is_at_start = False
            if self._is_reasoning:
                parts.reasoning += text
            else:
                parts.text, self._may_reason = parts.text + text, False
        if format := next((each for each in self._outline.formats if marker in (each.trigger, each.plain_lead)), None):
            self._calls = ToolParser(format, self._outline.tools)
        elif marker:
            reasoning = self._outline.reasoning
            self._is_reasoning = bool(reasoning and marker == reasoning.open)
            self._held, self._is_at_start, self._trims = self._held[len(marker) :], True, True
        return bool(marker)

    def _expected(self) -> tuple[list[str], list[str]]:
        """The markers that count only at a start, and those that count anywhere."""
        outline, reasoning = self._outline, self._outline.reasoning
        anywhere = [text for text, format in self._triggers.items() if outline.is_free and not format.is_anchored]
        if reasoning and self._is_reasoning:
            return [], [*(self._triggers[each].plain_lead for each in anywhere), reasoning.close]
        first = [*self._triggers, outline.text_lead]
        first += [reasoning.open, reasoning.close] if reasoning and self._may_reason else []
        return list(filter(None, first)), [*anywhere, *outline.noise]


def _find(text: str, first: Sequence[str], anywhere: Sequence[str], start: int, is_last: bool) -> tuple[int, str]:
    """The first marker and its place. Or no marker, and the place from which the text may yet become one."""
    initials = {each[0] for each in anywhere}
    for at, character in enumerate(text):
        if at == start or character in initials:
            markers = [*anywhere, *first] if at == start else anywhere
            if not is_last and any(len(text) - at < len(each) and each.startswith(text[at:]) for each in markers):
                return at, ""
            if found := [each for each in markers if text.startswith(each, at)]:
                return at, max(found, key=len)
    return len(text), ""
