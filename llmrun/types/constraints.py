"""Defines how the user's process tells the engine to constrain a reply, for structured output and tool calls."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# llguidance's options for JSON. With free white space, a model that dislikes the next token writes spaces without end.
ON_ONE_LINE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}


class ResponseFormat(NamedTuple):
    """The format that a user asked the answer to have. The kinds are keywords of `chat`."""

    kind: Literal["schema", "regex", "grammar"]
    source: str  # the JSON schema, regular expression or grammar, as text


class Fallback(NamedTuple):
    """A rule of a grammar that a client's schema may have made invalid, and a looser one to take its place then."""

    name: str
    definition: str
    replacement: str


@dataclass(frozen=True)
class Constraint:
    """The grammar of a whole reply, with its reasoning and tool calls, which the engine enforces."""

    lark: str  # in llguidance's dialect, where @answer refers to the format below
    answer: ResponseFormat | None = None
    fallbacks: tuple[Fallback, ...] = ()
    has_text: bool = True  # False where the reply is its reasoning and tool calls alone
    # A narrower grammar that the model mostly keeps to, whose fixed texts are drafted.
    usual: "Constraint | None" = None
