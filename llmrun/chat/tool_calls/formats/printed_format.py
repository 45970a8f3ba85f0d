"""Describes the one spelling of tool calls that a template prints, as the fixed texts between names, keys and values.

calls     = lead NAME head arguments (separator NAME head arguments)* tail turn_end
arguments = VALUE | [first pair (next pair)*] close
pair      = KEY assign VALUE close
"""

import re
from dataclasses import dataclass

from llmrun.chat.tool_calls.formats.call_format import JSON, Literals
from llmrun.text.patterns import SPACE, escape

# Placeholders in a fixed text, for what the model chooses.
ANY_ID = "\0"
ANY_NUMBER = "\1"
ANY_KEY = "\2"
_PLACEHOLDER_PATTERNS = {ANY_ID: r'[^\s<>"\[\]{}]{1,128}', ANY_KEY: r"[^<>\n]{1,128}", ANY_NUMBER: r"[0-9]{1,4}"}

MARKER = r"<[^<>\s\x00-\x02]+>|\[[A-Z_/]+\]"  # such as <tool_call> or [TOOL_CALLS], which is often one token
_PIECE = re.compile(rf"{MARKER}|.", re.DOTALL)
_TAKES_SPACE_BEFORE = re.compile(r"[<{}\[\]),;]")
_TAKES_SPACE_AFTER = re.compile(r'(?:[>{}\[\](,]|":)$')


@dataclass(frozen=True)
class PrintedPairs:
    """Holds the fixed texts of arguments that are written as keys and values, as in Qwen's XML."""

    first: str  # before the first key
    next: str  # before each later key
    assign: tuple[str, ...]  # between a key and its value. Some formats name the value's type here.
    assign_text: str | None  # the same before a string without quotes, or None if strings have quotes
    close: str  # after a value


@dataclass(frozen=True)
class PrintedFormat:
    """Holds the fixed texts of one format. The module's docstring shows where each stands."""

    lead: str
    head: str
    separator: str | None  # None where the template prints one call at most
    tail: str
    turn_end: str = ""  # usually the end token, which only the engine knows
    literals: Literals = JSON
    pairs: PrintedPairs | None = None  # None where the arguments are one object
    close: str = ""


# As Python writes a call's arguments, after the parenthesis.
PYTHON_PAIRS = PrintedPairs(first="", next=", ", assign=("=",), assign_text=None, close="")


def pieces(text: str) -> list[str]:
    """Splits a text into whole markers and single characters."""
    return _PIECE.findall(text)


def exact(text: str) -> str:
    """Returns a pattern for a fixed text, with whatever its placeholders allow."""
    return "".join(_PLACEHOLDER_PATTERNS.get(each) or escape(each) for each in text)


def loose(text: str) -> str:
    """Returns a pattern like `exact`, in which white space is free wherever it can't change the meaning.

    It ends with a certain character, so white space at the end of the text is for the next pattern to allow.
    """
    pattern = ""
    before = ""
    for piece in pieces(text):
        if not piece.isspace():
            is_colon_of_key = (before[-1:], piece) == ('"', ":")
            is_free = before[-1:].isspace() or _TAKES_SPACE_BEFORE.match(piece) or _TAKES_SPACE_AFTER.search(before)
            pattern += (SPACE if is_free or is_colon_of_key else "") + exact(piece)
        before += piece
    return pattern
