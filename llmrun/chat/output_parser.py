"""Splits a reply, as it arrives, into its reasoning, its text and its tool calls."""

from dataclasses import dataclass, field

from llmrun.chat.reasoning import ReasoningFormat
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.formats.call_format import CallFormat, Opening, Place, openings
from llmrun.chat.tool_calls.tool_parser import ToolParser
from llmrun.outputs import ToolCallPiece
from llmrun.text import patterns
from llmrun.text.reply_parts import Part, ReplyOutline, ReplyParts


@dataclass(frozen=True)
class Outline:
    """Describes what one reply may hold. Its grammar and its parser both follow from this, and so they agree."""

    reasoning: ReasoningFormat | None = None
    is_reasoning: bool = False  # the prompt has opened the reasoning, so the reply starts inside it
    continues: bool = False  # the prompt ends in the middle of the reasoning's text
    text_lead: str = ""  # a marker that the model writes before its answer
    ignored_markers: tuple[str, ...] = ()  # these are dropped wherever they occur in the answer
    formats: tuple[CallFormat, ...] = ()
    tools: tuple[Tool, ...] = ()  # those that may be called
    parallel: bool = True  # there may be several calls
    is_free: bool = True  # the answer may be any text, and have calls after it

    @property
    def openings(self) -> list[Opening]:
        """Returns the ways into a tool call. There are none if no tool may be called."""
        found = openings(self.formats, self.is_free) if self.tools else ()
        return [each for each in found if self.reasoning or each.place is not Place.REASONING]

    @property
    def parts(self) -> ReplyOutline:
        """Returns what tells the reply's parts from each other."""
        reasoning = self.reasoning or ReasoningFormat("", "")
        return ReplyOutline(
            reasoning_open=reasoning.open,
            reasoning_close=reasoning.close,
            is_reasoning=self.is_reasoning,
            reopens=reasoning.reopens,
            text_lead=self.text_lead,
            ignored_markers=self.ignored_markers,
            call_in_reasoning=self._call_in(Place.REASONING),
            call_at_start=self._call_in(Place.START),
            call_in_answer=self._call_in(Place.ANSWER),
            is_free=self.is_free,
        )

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns the fixed texts that the parser looks for. The engine must pass on the control tokens in them."""
        reasoning = (self.reasoning.open, self.reasoning.close) if self.reasoning else ()
        calls = (text for format in self.formats for text in format.texts)
        return tuple(dict.fromkeys(filter(None, (*reasoning, self.text_lead, *self.ignored_markers, *calls))))

    def _call_in(self, place: Place) -> str:
        """Returns the pattern of all the openings that count in that place."""
        names = patterns.any_text_of(each.name for each in self.tools)
        return patterns.one_of(each.with_names(names) for each in self.openings if each.place is place)


@dataclass
class ParsedDelta:
    """Holds what one piece of a reply adds to its reasoning, its text and its tool calls."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallPiece] = field(default_factory=list)


class OutputParser:
    """Parses one choice of one reply, for one thread at a time. How the text is cut into pieces changes nothing.

    White space beside a marker is not text, so trailing space is held back until more text follows.
    """

    def __init__(self, outline: Outline) -> None:
        self._parts = ReplyParts(outline.parts)
        self._tool_parser = ToolParser(outline.formats, outline.tools)
        self._space = ""
        self._is_after_marker = outline.is_reasoning and not outline.continues
        self._space_before_calls = ""  # it parts the text before them from any after them
        self._parts_with_text: set[Part] = set()

    @property
    def has_called(self) -> bool:
        """Returns whether the reply so far has tool calls, of which the last is complete."""
        return self._tool_parser.is_call_complete

    def feed(self, text: str, finish_reason: str | None = None) -> ParsedDelta:
        """Takes the next piece of the reply, and returns what is now certain. The last piece has a finish reason."""
        delta = ParsedDelta()
        while True:
            if self._parts.part is Part.CALLS:
                pieces, rest = self._tool_parser.feed(text, finish_reason)
                delta.calls += pieces
                if rest is None:
                    return delta
                self._parts.end_calls()
                text = rest
            text = self._read_up_to_calls(delta, text, is_last=bool(finish_reason))
            if not text:
                break
        if finish_reason and self._parts.part is Part.ANSWER:
            delta.text += self._space
        return delta

    def _read_up_to_calls(self, delta: ParsedDelta, text: str, is_last: bool) -> str:
        """Adds reasoning and answer to the delta. Returns the text from the start of a call on, if there is one."""
        calls = ""
        for stretch, part in self._parts.feed(text, is_last):
            if part in (Part.REASONING, Part.ANSWER):
                self._add(delta, stretch, part)
                continue
            if part is Part.CALLS:
                calls = stretch
                self._space_before_calls = self._space_before_calls or self._space or "\n"
            self._space = ""
            self._is_after_marker = True
        return calls

    def _add(self, delta: ParsedDelta, stretch: str, part: Part) -> None:
        pending = stretch.lstrip() if self._is_after_marker else self._space + stretch
        text = pending.rstrip()
        self._space = pending[len(text) :]
        if not text:
            return
        self._is_after_marker = False
        if part in self._parts_with_text:
            text = self._space_before_calls + text
        self._space_before_calls = ""
        self._parts_with_text.add(part)
        if part is Part.REASONING:
            delta.reasoning += text
        else:
            delta.text += text
