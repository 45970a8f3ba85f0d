"""Reads tool calls as they form, and gives their arguments as JSON in whatever format they are written.

A grammar holds the model to the format, so the text can be unfinished but not wrong.
"""

import json
import re
import secrets
from collections.abc import Generator, Sequence
from typing import TypeVar

from llmrun.chat.schemas import Schema, alternatives, may_be, properties_of, types_of
from llmrun.chat.tool_calls.call_format import FREE_KEY, CallFormat, Pairs, pattern
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.outputs import ToolCallPiece

T = TypeVar("T")
Reading = Generator[None, None, T]
"""Yields when it needs more text."""

_IN_STRING = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
_WORD = re.compile(r"[\w.$+-]+")
_NEVER = "(?!)"


class ToolParser:
    def __init__(self, format: CallFormat, tools: Sequence[Tool]) -> None:
        self._format, self._tools = format, {each.name: each for each in tools}
        self._text, self._is_last, self._is_between_pairs = "", False, False
        self._pieces: list[ToolCallPiece] = []
        self._index = -1
        self.is_whole = False  # the latest call
        self._reading = self._calls()

    def feed(self, text: str, is_last: bool = False) -> list[ToolCallPiece]:
        """`is_last` says that the model has ended the reply itself."""
        self._text, self._is_last = self._text + text, is_last
        next(self._reading)
        if is_last and self._is_between_pairs:
            self._end_pairs()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _calls(self) -> Reading[None]:
        format = self._format
        separator = _NEVER if format.separator is None else pattern(format.separator)
        yield from self._expect(pattern(format.lead))
        while True:
            tool = yield from self._tool()
            self._index, self.is_whole = self._index + 1, False
            self._pieces.append(ToolCallPiece(self._index, "", f"call_{secrets.token_hex(12)}", tool.name))
            yield from self._expect(pattern(format.head))
            if format.pairs:
                yield from self._pairs(format.pairs, tool, separator)
            else:
                yield from self._value("")
                self.is_whole = True
                yield from self._expect(separator)

    def _tool(self) -> Reading[Tool]:
        while True:
            found = [name for name in self._tools if self._text.startswith(name)]
            if found and not any(name.startswith(self._text) for name in self._tools):
                return self._tools[self._take(max(map(len, found)))]
            yield

    def _pairs(self, pairs: Pairs, tool: Tool, separator: str) -> Reading[None]:
        root = tool.parameters
        properties = {key: node for each in alternatives(root, root) for key, node in properties_of(each).items()}
        others = root.get("additionalProperties")
        keys = "|".join([*map(re.escape, properties), FREE_KEY])
        assign = f"(?P<text>{pattern(pairs.assign_text)})|{pattern(pairs.assign)}"
        before, comma = pairs.first, ""
        self._say("{")
        while True:
            self._is_between_pairs = True
            match = yield from self._expect(f"{separator}|{pattern(before)}(?P<key>{keys})(?:{assign})")
            if match["key"] is None:
                self._end_pairs()
                return
            self._is_between_pairs = False
            self._say(f"{comma}{_json(match['key'])}: ")
            node = properties.get(match["key"], others)
            types = types_of(root, node)
            if pairs.quote or match["text"] is None or "string" not in types:
                yield from self._value(pairs.quote)
                yield from self._expect(pattern(pairs.close))
            else:
                is_text = len(types) == 1 or pairs.assign_text != pairs.assign
                end, (space, rest) = pairs.text_end, pairs.padding
                yield from self._raw_text(end, space) if is_text else self._text_or_json(end, space, root, node)
                yield from self._expect(pattern(rest))
            before, comma = pairs.next, ", "

    def _end_pairs(self) -> None:
        self._say("}")
        self._is_between_pairs, self.is_whole = False, True

    def _value(self, quote: str) -> Reading[None]:
        """JSON, in which strings may have other quotes and keys none."""
        nesting, is_key = list[str](), False
        while True:
            while not (text := self._text) or (len(text) < len(quote) and quote.startswith(text)):
                yield
            if quote and text.startswith(quote):
                self._take(len(quote))
                yield from self._raw_text(quote)
            elif text[0] == '"':
                yield from self._json_text()
            elif nesting[-1:] == ["{"] and text[0] not in "{}[],: " and is_key:
                self._say(_json((yield from self._expect("[^:]+(?=:)"))[0]))
            elif word := _WORD.match(text):
                if word.end() == len(text) and not self._is_last:
                    yield
                    continue
                self._say(self._take(word.end()))
            else:
                nesting = [*nesting, text[0]] if text[0] in "{[" else nesting[:-1] if text[0] in "}]" else nesting
                is_key = text[0] in "{," or (is_key and text[0] == " ")
                self._say(self._take(1))
            if not nesting:
                return

    def _json_text(self) -> Reading[None]:
        self._say(self._take(1))
        while True:
            self._say(self._take(match.end() if (match := _IN_STRING.match(self._text)) else 0))
            if self._text.startswith('"'):
                self._say(self._take(1))
                return
            yield

    def _raw_text(self, end: str, space: str = "") -> Reading[None]:
        self._say('"')
        while (at := self._text.find(end)) < 0:
            starts = (each[:length] for each in (end, space + end) for length in range(len(each)))
            held = max(len(each) for each in starts if self._text.endswith(each))
            self._say(_json(self._take(len(self._text) - held))[1:-1])
            yield
        self._say(_json(self._take(at + len(end))[:at].removesuffix(space))[1:])

    def _text_or_json(self, end: str, space: str, root: Schema, node: object) -> Reading[None]:
        while (at := self._text.find(end)) < 0:
            yield
        text = self._take(at + len(end))[:at].removesuffix(space)
        try:
            value = json.loads(text)
            self._say(
                json.dumps(value, allow_nan=False)
                if not isinstance(value, str) and may_be(root, node, value)
                else _json(text)
            )
        except (ValueError, RecursionError):
            self._say(_json(text))

    def _expect(self, expected: str) -> Reading[re.Match[str]]:
        while not (match := re.match(expected, self._text)):
            yield
        self._take(match.end())
        return match

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken

    def _say(self, arguments: str) -> None:
        if self._pieces and (last := self._pieces[-1]).name is None:
            self._pieces[-1] = ToolCallPiece(last.index, last.arguments + arguments)
        elif arguments:
            self._pieces.append(ToolCallPiece(self._index, arguments))


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
