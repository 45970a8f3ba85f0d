"""Describes how a model writes tool calls, as the fixed texts between names, keys and values.

calls     = lead NAME head arguments (separator NAME head arguments)* tail
arguments = JSON | [first pair (next pair)*]
pair      = KEY assign VALUE close
"""

import re
from dataclasses import astuple, dataclass

# Placeholders in a fixed text, for what the model chooses.
ANY_ID = "\0"
ANY_NUMBER = "\1"
PLACEHOLDER_PATTERNS = {ANY_ID: r"[A-Za-z0-9_.-]{1,64}", ANY_NUMBER: r"[0-9]{1,4}"}
FREE_KEY = r"[A-Za-z0-9_.$-]{1,64}"  # a key that the tool's schema doesn't list

_MARKER = r"<[^<>\s\x00\x01]+>|\[[A-Z_/]+\]"  # such as <tool_call> or [TOOL_CALLS], which is often one token
_PIECE = re.compile(rf"{_MARKER}|.", re.DOTALL)


@dataclass(frozen=True)
class Pairs:
    """Holds the fixed texts of arguments that are written as keys and values, as in Qwen's XML, instead of JSON."""

    first: str  # before the first key
    next: str  # before each later key
    assign: str  # between a key and its value
    assign_text: str  # the same, where the value is a string
    quote: str  # around a string. With one, nested values are written in the same way.
    close: str  # after a value

    @property
    def text_end(self) -> str:
        """Returns the text that ends a string, and that a string therefore can't hold."""
        return self.quote or self.close.strip()

    @property
    def padding(self) -> tuple[str, str]:
        """Returns the space before and after a bare string's end. The first is not part of the string."""
        before, _, after = self.close.partition(self.close.strip())
        return before, after


@dataclass(frozen=True)
class CallFormat:
    """Holds the fixed texts of one format. The module's docstring shows where each stands."""

    lead: str
    head: str
    separator: str | None  # None where a reply has one call at most
    tail: str  # the reply may end anywhere in it, since only the engine knows the end tokens
    pairs: Pairs | None = None  # None where the arguments are JSON
    fixed_trigger: str = ""  # for a lead whose first marker also starts other things

    @property
    def trigger(self) -> str:
        """Returns the start of the lead, which commits the model to a call."""
        marker = re.match(_MARKER, self.lead)
        return self.fixed_trigger or (marker[0] if marker else self.plain_lead)

    @property
    def plain_lead(self) -> str:
        """Returns the lead up to its first placeholder.

        This is the trigger within reasoning, where a model may mention the shorter one without meaning a call.
        """
        return re.split(f"[{ANY_ID}{ANY_NUMBER}]", self.lead)[0]

    @property
    def is_anchored(self) -> bool:
        """Returns whether the trigger might be prose, and so counts only at the start of the answer."""
        return not re.search(r"<|\[[A-Z]", self.trigger)

    @property
    def texts(self) -> tuple[str, ...]:
        """Returns all the fixed texts."""
        return self.lead, self.head, self.separator or "", self.tail, *(astuple(self.pairs) if self.pairs else ())


def pieces(text: str) -> list[str]:
    """Splits a text into whole markers and single characters."""
    return _PIECE.findall(text)


def pattern(text: str) -> str:
    """Returns a regular expression that matches a fixed text, with whatever its placeholders allow."""
    return "".join(PLACEHOLDER_PATTERNS.get(each) or re.escape(each) for each in text)
