"""Describes one way in which a model may write tool calls, as the patterns between names, keys and values.

calls     = trigger lead call (separator call)* tail
call      = before_name NAME head open arguments close | arguments head NAME close
arguments = VALUE | [first pair (next pair)*] | nothing
pair      = KEY assign VALUE close

A model has several formats. Those with the same tail may follow each other's calls with their separators.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from llmrun.text.patterns import SPACE, unescaped

# The key of a pair that the tool's schema doesn't list.
FREE_KEY = r"""[^\s<>"'=(),/](?:[^\n<>"=(),]{0,126}[^\s<>"'=(),])?"""


@dataclass(frozen=True)
class Literals:
    """Says how values are written. JSON is allowed in any case."""

    is_python: bool = False  # so are True, False, None, and strings as Python writes them
    quote: str = ""  # so are strings between two of this marker, and keys without quotes, as Gemma writes them
    is_usual: bool = False  # narrows all that to the usual spelling, which is drafted

    @property
    def space(self) -> str:
        """Returns the pattern of the white space that may stand before a value or a sign."""
        return ("" if self.quote else " ?") if self.is_usual else SPACE

    @property
    def has_only_marker(self) -> bool:
        """Returns whether strings have no other quotes than the marker, and keys have none."""
        return self.is_usual and bool(self.quote)


JSON = Literals()
PYTHON = Literals(is_python=True)


@dataclass(frozen=True)
class BareStrings:
    """Says how a pair holds a string that has no quotes, and so can't contain what ends it."""

    assign: str
    end: str
    padding: tuple[str, str] = ("", "")  # plain texts that may stand before and after the string
    wrapper: tuple[str, str] | None = None  # plain texts that may enclose a string, which then may contain `end`


@dataclass(frozen=True)
class Pairs:
    """Holds the patterns of arguments that are written as keys and values."""

    first: str
    next: str
    assign: str
    close: str
    bare_strings: BareStrings | None = None
    item_key: str = ""  # with one, objects are nested pairs too, and so are arrays, whose items all have this key

    @property
    def marks_strings(self) -> bool:
        """Returns whether the text after a key tells a string without quotes from other values."""
        return bool(self.bare_strings and self.bare_strings.assign != self.assign)


class Place(Enum):
    """Names where in a reply an opening counts."""

    REASONING = auto()
    START = auto()  # of the answer, or of the text after a call
    ANSWER = auto()


@dataclass(frozen=True)
class CallFormat:
    """Holds the patterns of one format. The module's docstring shows where each stands."""

    trigger: str  # a marker that commits the model to a call, or "" where the lead might be prose
    lead: str
    before_name: str
    head: str
    close: str
    separator: str | None
    tail: str
    ending: str  # where the reply may end after a call, which may be inside the tail
    open: str = ""  # apart from the head, where another format has the same head without it
    literals: Literals = JSON
    pairs: Pairs | None = None
    has_arguments: bool = True
    is_name_last: bool = False
    is_anchored: bool = False  # without a trigger, the lead still commits the model at the start of the answer
    usual: "CallFormat | None" = None  # in a model's first format: just what it mostly writes, which is drafted

    @property
    def whole_lead(self) -> str:
        return self.trigger + self.lead

    @property
    def texts(self) -> tuple[str, ...]:
        """Returns texts that hold all the format's markers."""
        patterns = [self.whole_lead, self.before_name, self.head, self.open, self.close]
        patterns += [self.separator or "", self.ending]
        if pairs := self.pairs:
            patterns += [pairs.first, pairs.next, pairs.assign, pairs.close]
            patterns += [pairs.bare_strings.assign] if pairs.bare_strings else []
        return *(unescaped(each.replace(SPACE, "")) for each in patterns), self.literals.quote

    def with_pairs(self, **changes: Any) -> "CallFormat":
        """Returns the format with these changes to its pairs."""
        return replace(self, pairs=self.pairs and replace(self.pairs, **changes))

    def with_bare_strings(self, **changes: Any) -> "CallFormat":
        """Returns the format with these changes to its strings without quotes."""
        strings = self.pairs and self.pairs.bare_strings
        return self.with_pairs(bare_strings=strings and replace(strings, **changes))

    def without_trigger(self) -> "CallFormat":
        """Returns the format for a marker that prose may hold too, so that only a tool's name after it makes a call."""
        return replace(self, trigger="", lead=self.whole_lead)


Formats = tuple[CallFormat, ...]


class Opening(NamedTuple):
    """Holds a pattern that commits the model to a call. The grammar and the parser both look for these."""

    format: CallFormat
    place: Place
    pattern: str
    rest_of_lead: str = ""
    needs_name: bool = False  # it takes a tool's name and the head too

    def with_names(self, names: str) -> str:
        """Returns the whole pattern, given that of the tools' names."""
        return self.pattern + (self.format.before_name + names + self.format.head if self.needs_name else "")


def openings(formats: Sequence[CallFormat], is_free: bool) -> Iterator[Opening]:
    """Yields all the ways into a call. Unless the answer `is_free` text, a call can only be at its start."""
    for format in formats:
        if format.trigger:  # reasoning may only mention the trigger, so there it takes the whole lead
            yield Opening(format, Place.REASONING, format.whole_lead)
            yield Opening(format, Place.ANSWER if is_free else Place.START, format.trigger, rest_of_lead=format.lead)
        elif not is_free:
            yield Opening(format, Place.START, format.lead, needs_name=not format.lead)
        else:
            if format.is_anchored:
                yield Opening(format, Place.START, format.lead)
            if format.has_arguments and not format.is_name_last:
                yield Opening(format, Place.ANSWER if format.lead else Place.START, format.lead, needs_name=True)
