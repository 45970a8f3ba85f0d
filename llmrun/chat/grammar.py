"""Builds the grammar of a whole reply: its reasoning, and then its answer and its tool calls."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from llmrun.chat.lark import ANY_TEXT, NOTHING, Lark, literal, not_starting_with, without
from llmrun.chat.output_parser import Outline
from llmrun.chat.reasoning import ReasoningFormat
from llmrun.chat.tool_calls.call_grammar import CallGrammar
from llmrun.chat.tool_calls.formats.call_format import CallFormat, Opening, Place
from llmrun.text.patterns import any_text_of
from llmrun.types.constraints import Constraint, ResponseFormat

_FEW_SPACES = "/[ \\n]{0,3}/"  # bounded, or a model that would rather write text could write white space without end
_ANY_SPACES = "/\\s*/"
_MAX_MARKERS_BEFORE_CALL = 3
_CACHED_GRAMMARS = 16  # an agent sends the same tools each time


@functools.lru_cache(_CACHED_GRAMMARS)
def constraint_for(outline: Outline, response_format: ResponseFormat | None) -> Constraint | None:
    """Returns the constraint that holds a reply to its outline, or None if any text will do."""
    if not (outline.tools or response_format):
        return None
    constraint = _constraint(outline, response_format)
    if outline.tools and (usual := outline.formats[0].usual):
        return replace(constraint, usual=_constraint(replace(outline, formats=(usual,)), response_format))
    return constraint


def without_calls(outline: Outline) -> Constraint:
    """Returns a constraint that allows any text but the start of one of the outline's calls."""
    lark = Lark()
    return Constraint(lark.with_start(_ReplyGrammar(lark, outline).text_without_calls(outline.is_reasoning)))


def _constraint(outline: Outline, response_format: ResponseFormat | None) -> Constraint:
    lark = Lark()
    source = lark.with_start(_ReplyGrammar(lark, outline).whole(response_format))
    return Constraint(source, response_format, tuple(lark.fallbacks), has_text=outline.is_free or bool(response_format))


class _ReplyGrammar:
    """Adds the rules for one outline to a grammar.

    Free text is one lexeme that runs to the end of the reply. Beside it runs a lazy one for each way into a call, which
    takes over as soon as it matches. So any text is allowed until it holds an opening, and then only a valid call.
    """

    def __init__(self, lark: Lark, outline: Outline) -> None:
        self._lark = lark
        self._outline = outline
        self._calls = CallGrammar(lark, outline.tools, self._after_call)
        self._openings = outline.openings
        self._after_calls: dict[str, str] = {}  # the names of their rules, by the formats' tails

    def whole(self, response_format: ResponseFormat | None) -> str:
        """Returns the grammar of the whole reply."""
        outline = self._outline
        if outline.is_free:
            return " | ".join([ANY_TEXT, *self._text_and_calls(NOTHING, outline.is_reasoning)])
        # White space before a marker is a lexeme of its own, or it would hide that of an answer's grammar.
        options = [f"{_FEW_SPACES} {each}" for each in self._calls_at_once(NOTHING)]
        if response_format:
            options.append(self._formatted_answer())
        body = self._lark.rule(" | ".join(options))
        return self._with_reasoning(outline.reasoning, body) if outline.reasoning else body

    def text_without_calls(self, is_reasoning: bool) -> str:
        """Returns a terminal for any text that has no opening."""
        starts = (f"{self._text_before(each.place, is_reasoning)} {self._with_names(each)}" for each in self._openings)
        return self._lark.terminal(not_starting_with(" | ".join(starts)))

    def _formatted_answer(self) -> str:
        """Returns the grammar of an answer in the request's format, after the marker that may stand before answers."""
        if not self._outline.text_lead:
            return "@answer"
        text_lead = self._lark.up_to(literal(self._outline.text_lead))
        return f"{_FEW_SPACES} {text_lead} {_FEW_SPACES} @answer"

    def _with_reasoning(self, reasoning: ReasoningFormat, body: str) -> str:
        """Returns the grammar of free reasoning that ends in a call or is followed by `body`, or of `body` alone."""
        close = literal(reasoning.close)
        up_to_close = self._lark.up_to(f"{ANY_TEXT} {close}")
        options = [f"{up_to_close} {_FEW_SPACES} {body}"]
        for opening in self._openings:
            if opening.place is Place.REASONING:
                options += self._calls.from_opening(without(close), opening)
        inside = " | ".join(options)
        if self._outline.is_reasoning:
            return inside
        up_to_open = self._lark.up_to(literal(reasoning.open))
        return f"{_FEW_SPACES} {up_to_open} ({inside}) | {body}"

    def _with_names(self, opening: Opening) -> str:
        return self._lark.pattern(opening.with_names(any_text_of(each.name for each in self._outline.tools)))

    def _text_and_calls(self, before: str, is_reasoning: bool) -> Iterator[str]:
        """Yields the grammars of the terminal `before`, free text, and then calls."""
        for opening in self._openings:
            yield from self._calls.from_opening(f"{before} {self._text_before(opening.place, is_reasoning)}", opening)

    def _calls_at_once(self, before: str) -> Iterator[str]:
        """Yields the grammars of the terminal `before` and then calls, with only the answer's own markers between."""
        outline = self._outline
        if outline.ignored_markers:
            marker = self._lark.pattern(any_text_of(filter(None, (outline.text_lead, *outline.ignored_markers))))
            before += f" ({marker} {_FEW_SPACES}){{0,{_MAX_MARKERS_BEFORE_CALL}}}"
        for opening in self._openings:
            if opening.place is Place.START:
                yield from self._calls.from_opening(before, opening)

    def _text_before(self, place: Place, is_reasoning: bool) -> str:
        """Returns a terminal for all the free text after which the reply is in that place."""
        reasoning = self._outline.reasoning
        if not reasoning:
            return _ANY_SPACES if place is Place.START else ANY_TEXT
        close = literal(reasoning.close)
        if place is Place.START:
            thought = f"({ANY_TEXT} {close})" if is_reasoning else f"({ANY_TEXT} {close})?"
            return self._lark.terminal(f"{thought} {_ANY_SPACES}")
        unclosed = without(close)
        if not is_reasoning:
            unclosed = f"{_ANY_SPACES} {literal(reasoning.open)} {unclosed}"
        if place is Place.REASONING:
            return self._lark.terminal(unclosed)
        return self._lark.terminal(f"{ANY_TEXT} & ~({unclosed})")

    def _after_call(self, format: CallFormat) -> str:
        """Returns the rule for the rest of the reply after a call in this format."""
        if format.tail in self._after_calls:
            return self._after_calls[format.tail]
        lark = self._lark
        name = lark.new_name()
        self._after_calls[format.tail] = name  # before its body, in which more calls lead back to it
        end = lark.terminal(f"{lark.pattern(format.ending)} {_FEW_SPACES}")
        others = self._with_more_calls(format) if self._outline.parallel else self._without_more_calls(format)
        lark.define(name, " | ".join((end, *others)))
        return name

    def _with_more_calls(self, format: CallFormat) -> Iterator[str]:
        """Yields the grammars of what may follow a call, if the reply may have several."""
        for separator in self._separators(format):
            yield from self._calls.from_opening(NOTHING, separator)
        tail = self._lark.pattern(format.tail)
        if self._outline.is_free:
            yield self._lark.terminal(f"{tail} {ANY_TEXT}")
            yield from self._text_and_calls(tail, is_reasoning=False)
        else:
            yield from self._calls_at_once(f"{tail} {_FEW_SPACES}")

    def _without_more_calls(self, format: CallFormat) -> Iterator[str]:
        """Yields the grammar of the text that may follow the reply's only call, if any may."""
        if not self._outline.is_free:
            return
        lark = self._lark
        text = f"({lark.pattern(format.tail)} {self.text_without_calls(is_reasoning=False)})"
        separators = (lark.pattern(each.pattern) for each in self._separators(format) if each.pattern)
        yield lark.terminal(" & ".join((text, *map(not_starting_with, separators))))

    def _separators(self, format: CallFormat) -> list[Opening]:
        """Returns the ways into a call that come in place of the tail of a call in this format."""
        return [
            Opening(each, Place.START, each.separator)
            for each in self._outline.formats
            if each.tail == format.tail and each.separator is not None
        ]
