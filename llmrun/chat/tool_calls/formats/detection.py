"""Finds a model's format for tool calls, from how its chat template prints made-up ones."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.formats.call_format import PYTHON, Literals
from llmrun.chat.tool_calls.formats.printed_format import (
    ANY_ID,
    ANY_NUMBER,
    MARKER,
    PYTHON_PAIRS,
    PrintedFormat,
    PrintedPairs,
    pieces,
)

Arguments = Mapping[str, object]

# Sentinels, which no template prints by itself. What it prints between them is the model's format.
PROBE_KEY = "zqakey"
PROBE_NUMBER_KEY = "zqbkey"  # it sorts after PROBE_KEY, since some templates sort the arguments
PROBE_TEXT = "zqText"
_NUMBER = 975319753
_IDS = ("zqIdFirst", "zqIdOther")
_FIELDS = {PROBE_KEY: {"type": "string", "description": "a"}, PROBE_NUMBER_KEY: {"type": "integer", "description": "b"}}
PROBE_TOOLS = tuple(
    Tool(name, "A tool", {"type": "object", "properties": _FIELDS, "required": []}) for name in ("zqFirst", "zqSecond")
)

_ARGUMENTS = re.compile(
    rf'\{{\s*"{PROBE_KEY}":\s*"{PROBE_TEXT}"\s*\}}'
    rf"|\{{{PROBE_KEY}:(?P<quote>{MARKER}){PROBE_TEXT}(?P=quote)\}}"
    rf"|\({PROBE_KEY}=(?P<python_quote>['\"]){PROBE_TEXT}(?P=python_quote)\)"
)
_MIN_TEXT_END_LENGTH = 3  # a shorter end of a string would turn up inside strings


class FormatDetector:
    """Compares what one template prints for different calls, and keeps no state.

    `print_calls` returns what the model would write for a reply with those calls, or "" if the template refuses it.
    `answer_end` is what the template prints after a plain answer.
    """

    def __init__(self, print_calls: Callable[[Sequence[Arguments]], str], answer_end: str) -> None:
        self._print_calls = print_calls
        self._answer_end = answer_end.strip()

    def detect(self) -> PrintedFormat | None:
        """Returns the format that the template seems to have, or None. The caller must check that it parses back."""
        try:
            format = self._format_with_quotes() or self._format_with_tags()
        except ValueError:  # something that was put in didn't come out
            return None
        at = self._turn_end_index(format.tail)
        return replace(format, tail=format.tail[:at].rstrip(), turn_end=format.tail[at:])

    def _format_with_quotes(self) -> PrintedFormat | None:
        """Returns the format if the template prints arguments as JSON, as Gemma's like of it, or as a Python call."""
        arguments = {PROBE_KEY: PROBE_TEXT}
        spelling = _ARGUMENTS.search(self._print_calls([arguments]))
        if not spelling:
            return None
        lead, head, tail = self._between([arguments], PROBE_TOOLS[0].name, spelling[0])
        format = PrintedFormat(lead, head, self._separator(arguments, spelling[0]), tail)
        if spelling["python_quote"]:
            return replace(format, head=f"{head}(", literals=PYTHON, pairs=PYTHON_PAIRS, close=")")
        return replace(format, literals=Literals(True, spelling["quote"])) if spelling["quote"] else format

    def _format_with_tags(self) -> PrintedFormat:
        """Returns the format of a template that prints keys and values, as in XML. Raises ValueError if it doesn't."""
        name = PROBE_TOOLS[0].name
        number = str(_NUMBER)
        lead, before_key, assign, after_number = self._between(
            [{PROBE_NUMBER_KEY: _NUMBER}], name, PROBE_NUMBER_KEY, number
        )
        _, assign_text, between_pairs, _ = self._between(
            [{PROBE_KEY: PROBE_TEXT, PROBE_NUMBER_KEY: _NUMBER}], PROBE_KEY, PROBE_TEXT, PROBE_NUMBER_KEY
        )
        # What follows a value whether or not another follows it closes the pair.
        close = _common_start(between_pairs, after_number).rstrip()
        tail = after_number.removeprefix(close)
        if len(close.lstrip()) < _MIN_TEXT_END_LENGTH or not tail.strip():
            raise ValueError("The end of a string or of a call can't be told from its content.")
        separator = self._separator({PROBE_NUMBER_KEY: _NUMBER}, number)
        # What follows the name whether or not there are arguments is the head.
        _, after_lone_name = self._between([{}], name)
        head = _common_start(before_key, after_lone_name.removesuffix(tail)).rstrip()
        first = before_key.removeprefix(head)
        pairs = PrintedPairs(first, between_pairs.removeprefix(close), (assign,), assign_text, close)
        return PrintedFormat(lead, head, separator and separator.removeprefix(close), tail, "", PYTHON, pairs)

    def _turn_end_index(self, tail: str) -> int:
        """Returns the index in the tail at which the calls are over, and the end of the turn begins."""
        ends = filter(None, (self._answer_end, *re.findall(MARKER, self._answer_end)))
        if found := [tail.index(each) for each in ends if each in tail]:
            return min(found)
        markers = list(re.finditer(MARKER, tail))
        # A turn with calls may have an end token of its own.
        has_end = len(markers) > 1 and (self._answer_end or "eos" in markers[-1][0])
        return markers[-1].start() if has_end else len(tail)

    def _separator(self, arguments: Arguments, end: str) -> str | None:
        """Returns the text from one call's `end` to the next one's name, or None if the template prints only one."""
        try:
            return self._between([arguments, arguments], end, PROBE_TOOLS[1].name)[1]
        except ValueError:
            return None

    def _between(self, calls: Sequence[Arguments], *sentinels: str) -> list[str]:
        """Prints the calls, and returns the texts around the sentinels. Raises ValueError if one is missing."""
        rest = self._print_calls(calls)
        texts = []
        for sentinel in sentinels:
            at = rest.index(sentinel)
            texts.append(rest[:at])
            rest = rest[at + len(sentinel) :]
        return [_with_placeholders(each) for each in (*texts, rest)]


def probe_calls(calls: Sequence[Arguments]) -> list[dict[str, Any]]:
    """Returns a message's `tool_calls`, with one call of each of PROBE_TOOLS for as many arguments as are given."""
    return [
        {"id": id, "type": "function", "function": {"name": tool.name, "arguments": arguments}}
        for id, tool, arguments in zip(_IDS, PROBE_TOOLS, calls, strict=False)
    ]


def _with_placeholders(text: str) -> str:
    """Replaces what the model chooses in a fixed text, a call's id or its index, with placeholders."""
    text = re.sub("|".join((*_IDS, *(each.name for each in PROBE_TOOLS))), ANY_ID, text)
    return re.sub(r'(?<=[":])\d\b', ANY_NUMBER, text)


def _common_start(a: str, b: str) -> str:
    """Returns the longest common prefix that splits no marker, and so no token."""
    common = ""
    for ours, theirs in zip(pieces(a), pieces(b), strict=False):
        if ours != theirs:
            break
        common += ours
    return common
