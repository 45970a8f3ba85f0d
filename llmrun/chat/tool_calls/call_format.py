"""How a model writes tool calls, as the fixed texts between names, keys and values.

calls     = lead NAME head arguments (separator NAME head arguments)* tail
arguments = JSON | [first pair (next pair)*]
pair      = KEY assign VALUE close
"""

import re
from dataclasses import astuple, dataclass

ANY_ID, ANY_NUMBER = "\0", "\1"  # stand in a fixed text for what the model chooses
HOLES = {ANY_ID: r"[A-Za-z0-9_.-]{1,64}", ANY_NUMBER: r"[0-9]{1,4}"}
FREE_KEY = r"[A-Za-z0-9_.$-]{1,64}"

_MARKER = r"<[^<>\s\x00\x01]+>|\[[A-Z_/]+\]"
_PIECE = re.compile(rf"{_MARKER}|.", re.DOTALL)


@dataclass(frozen=True)
class Pairs:
    first: str
    next: str
    assign: str
    assign_text: str  # before a string
    quote: str  # around a string. With one, nested values are written in the same way.
    close: str

    @property
    def text_end(self) -> str:
        return self.quote or self.close.strip()

    @property
    def padding(self) -> tuple[str, str]:
        """The space before and after a bare string's end. The first is dropped if the model writes it."""
        before, _, after = self.close.partition(self.close.strip())
        return before, after


@dataclass(frozen=True)
class CallFormat:
    lead: str
    head: str
    separator: str | None  # None where a reply has one call at most
    tail: str  # the reply may end anywhere in it, since only the engine knows the end tokens
    pairs: Pairs | None = None
    fixed_trigger: str = ""

    @property
    def trigger(self) -> str:
        """The start of the lead that commits the model to a call."""
        marker = re.match(_MARKER, self.lead)
        return self.fixed_trigger or (marker[0] if marker else self.plain_lead)

    @property
    def plain_lead(self) -> str:
        """The trigger within reasoning, where a model may only mention its marker."""
        return re.split(f"[{ANY_ID}{ANY_NUMBER}]", self.lead)[0]

    @property
    def is_anchored(self) -> bool:
        """Whether the trigger might be prose, and so counts only at the start of the answer."""
        return not re.search(r"<|\[[A-Z]", self.trigger)

    @property
    def texts(self) -> tuple[str, ...]:
        return self.lead, self.head, self.separator or "", self.tail, *(astuple(self.pairs) if self.pairs else ())


def pieces(text: str) -> list[str]:
    """Whole markers, and single characters."""
    return _PIECE.findall(text)


def pattern(text: str) -> str:
    return "".join(HOLES.get(each) or re.escape(each) for each in text)
