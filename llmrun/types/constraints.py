"""What a reply must look like, as the parent tells the engine."""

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
    """The form that a user asked for. The kinds are the keywords of `chat`."""

    kind: Literal["schema", "regex", "grammar"]
    source: str


@dataclass(frozen=True)
class Constraint:
    lark: str  # in llguidance's dialect, where @answer stands for the answer
    answer: ResponseFormat | None = None
