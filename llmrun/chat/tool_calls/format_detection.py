"""Finds a model's format for tool calls, from how its chat template prints made-up ones."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llmrun.chat.tool_calls.call_format import ANY_ID, ANY_NUMBER, CallFormat, Pairs, pieces
from llmrun.chat.tool_calls.definitions import Tool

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

_MIN_TEXT_END_LENGTH = 3  # a shorter end of a string would turn up inside strings

# The template of gpt-oss puts the recipient before the channel, and the model mostly puts it after.
HARMONY_CALLS = tuple(
    CallFormat(
        lead,
        head=" <|constrain|>json<|message|>",
        separator=None,
        tail="",
        fixed_trigger=lead.removesuffix("functions."),
    )
    for lead in ("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.")
)


class FormatDetector:
    """Compares what one template prints for different calls, and keeps no state.

    `print_calls` returns what the model would write for a reply with those calls, or "" if the template refuses it.
    """

    def __init__(self, print_calls: Callable[[Sequence[Arguments]], str]) -> None:
        self._print_calls = print_calls

    def detect(self) -> CallFormat | None:
        """Returns the format that the template seems to have, or None. The caller must check that it parses back."""
        try:
            return self._json_format() or self._pairs_format()
        except ValueError:  # something that was put in didn't come out
            return None

    def _json_format(self) -> CallFormat | None:
        """Returns the format if the template prints arguments as JSON, and otherwise None."""
        arguments = {PROBE_KEY: PROBE_TEXT}
        spelling = re.search(rf'\{{\s*"{PROBE_KEY}":\s*"{PROBE_TEXT}"\s*\}}', self._print_calls([arguments]))
        if not spelling:
            return None
        lead, head, tail = self._between([arguments], PROBE_TOOLS[0].name, spelling[0])
        return CallFormat(lead, head, self._separator(arguments, spelling[0]), tail)

    def _pairs_format(self) -> CallFormat:
        """Returns the format of a template that prints keys and values, as in XML. Raises ValueError if it doesn't."""
        name = PROBE_TOOLS[0].name
        number = str(_NUMBER)
        lead, before_key, assign, after_number = self._between(
            [{PROBE_NUMBER_KEY: _NUMBER}], name, PROBE_NUMBER_KEY, number
        )
        # What follows a string, and doesn't follow a number, is its quote.
        _, assign_text, after_text = self._between([{PROBE_KEY: PROBE_TEXT}], PROBE_KEY, PROBE_TEXT)
        quote = after_text.removesuffix(after_number)
        # What follows a value whether or not another follows it closes the pair.
        _, between_pairs, _ = self._between(
            [{PROBE_KEY: PROBE_TEXT, PROBE_NUMBER_KEY: _NUMBER}], PROBE_TEXT, PROBE_NUMBER_KEY
        )
        between_pairs = between_pairs.removeprefix(quote)
        close = _common_start(between_pairs, after_number)
        tail = after_number.removeprefix(close)
        separator = self._separator({PROBE_NUMBER_KEY: _NUMBER}, number)
        # What follows the name whether or not there are arguments is the head.
        _, after_lone_name = self._between([{}], name)
        head = _common_start(before_key, after_lone_name.removesuffix(tail))
        pairs = Pairs(
            first=before_key.removeprefix(head),
            next=between_pairs.removeprefix(close),
            assign=assign,
            assign_text=assign_text.removesuffix(quote),
            quote=quote,
            close=close,
        )
        if len(pairs.text_end) < _MIN_TEXT_END_LENGTH:
            raise ValueError("The end of a string can't be told from its content.")
        return CallFormat(lead, head, separator and separator.removeprefix(close), tail, pairs)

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
