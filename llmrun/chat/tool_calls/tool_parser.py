"""Parses tool calls as they stream in, and gives their arguments as JSON in whatever format they are written.

A grammar holds the model to the format, so the text can be unfinished but not wrong.
"""

import json
import re
import secrets
from collections.abc import Generator, Sequence
from typing import TypeVar

from llmrun.chat.schema_queries import alternatives, may_be, properties_of, types_of
from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls.call_format import FREE_KEY, CallFormat, Pairs, pattern
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.outputs import ToolCallPiece

T = TypeVar("T")
Parsing = Generator[None, None, T]
"""A step of the parser, which yields whenever it needs more text."""

_IN_STRING = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
_WORD = re.compile(r"[\w.$+-]+")
_NEVER = "(?!)"  # a pattern that matches nothing


class ToolParser:
    """Parses the calls of one reply, from the first one's lead to the end, for one thread at a time.

    It is a recursive descent written as generators, so that it can stop at any character and go on at the next `feed`.
    """

    def __init__(self, format: CallFormat, tools: Sequence[Tool]) -> None:
        self._format = format
        self._tools = {each.name: each for each in tools}
        self._pending = ""  # text that has come, and has not been parsed
        self._is_last = False
        self._is_between_pairs = False
        self._pieces: list[ToolCallPiece] = []  # for the current `feed` to return
        self._index = -1  # of the current call
        self.is_call_complete = False
        self._parsing = self._calls()

    def feed(self, text: str, is_last: bool = False) -> list[ToolCallPiece]:
        """Takes more text, and returns the pieces that it adds. `is_last` says that the model ended the reply."""
        self._pending += text
        self._is_last = is_last
        next(self._parsing)
        if is_last and self._is_between_pairs:
            self._end_pairs()
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _calls(self) -> Parsing[None]:
        format = self._format
        separator = _NEVER if format.separator is None else pattern(format.separator)
        yield from self._expect(pattern(format.lead))
        while True:
            tool = yield from self._tool()
            self._index += 1
            self.is_call_complete = False
            self._pieces.append(ToolCallPiece(self._index, "", f"call_{secrets.token_hex(12)}", tool.name))
            yield from self._expect(pattern(format.head))
            if format.pairs:
                yield from self._pairs(format.pairs, tool, separator)
            else:
                yield from self._value(quote="")
                self.is_call_complete = True
                yield from self._expect(separator)

    def _tool(self) -> Parsing[Tool]:
        """Reads a tool's name. One name may start another, so it waits until no longer one can match."""
        while True:
            found = [name for name in self._tools if self._pending.startswith(name)]
            if found and not any(name.startswith(self._pending) for name in self._tools):
                return self._tools[self._take(max(map(len, found)))]
            yield

    def _pairs(self, pairs: Pairs, tool: Tool, separator: str) -> Parsing[None]:
        """Reads one call's keys and values, and the separator after them, and emits them as a JSON object."""
        root = tool.parameters
        properties = {key: node for each in alternatives(root, root) for key, node in properties_of(each).items()}
        keys = "|".join([*map(re.escape, properties), FREE_KEY])
        assign = f"(?P<text>{pattern(pairs.assign_text)})|{pattern(pairs.assign)}"
        before_key = pairs.first
        comma = ""
        self._emit("{")
        while True:
            self._is_between_pairs = True
            match = yield from self._expect(f"{separator}|{pattern(before_key)}(?P<key>{keys})(?:{assign})")
            if match["key"] is None:
                self._end_pairs()
                return
            self._is_between_pairs = False
            self._emit(f"{comma}{_json(match['key'])}: ")
            node = properties.get(match["key"], root.get("additionalProperties"))
            yield from self._pair_value(pairs, root, node, follows_assign_text=match["text"] is not None)
            before_key = pairs.next
            comma = ", "

    def _pair_value(self, pairs: Pairs, root: Schema, node: object, follows_assign_text: bool) -> Parsing[None]:
        """Reads a pair's value and its closing text. Where the format doesn't mark strings, the schema tells."""
        types = types_of(root, node)
        if pairs.quote or not follows_assign_text or "string" not in types:
            yield from self._value(pairs.quote)
            yield from self._expect(pattern(pairs.close))
            return
        space_before, space_after = pairs.padding
        if len(types) == 1 or pairs.assign_text != pairs.assign:
            yield from self._bare_string(pairs.text_end, space_before)
        else:
            yield from self._string_or_json(pairs.text_end, space_before, root, node)
        yield from self._expect(pattern(space_after))

    def _end_pairs(self) -> None:
        self._emit("}")
        self._is_between_pairs = False
        self.is_call_complete = True

    def _value(self, quote: str) -> Parsing[None]:
        """Reads one JSON value, in which keys may be bare and strings may stand between two of `quote`."""
        open_brackets: list[str] = []
        expects_key = False
        while True:
            while not self._pending or (len(self._pending) < len(quote) and quote.startswith(self._pending)):
                yield
            character = self._pending[0]
            if quote and self._pending.startswith(quote):
                self._take(len(quote))
                yield from self._bare_string(quote)
            elif character == '"':
                yield from self._json_string()
            elif expects_key and open_brackets[-1:] == ["{"] and character not in "{}[],: ":
                key = yield from self._expect("[^:]+(?=:)")
                self._emit(_json(key[0]))
            elif word := _WORD.match(self._pending):  # a number, true, false or null
                if word.end() == len(self._pending) and not self._is_last:
                    yield
                    continue
                self._emit(self._take(word.end()))
            else:
                if character in "{[":
                    open_brackets.append(character)
                elif character in "}]" and open_brackets:
                    open_brackets.pop()
                if character != " ":
                    expects_key = character in "{,"
                self._emit(self._take(1))
            if not open_brackets:
                return

    def _json_string(self) -> Parsing[None]:
        self._emit(self._take(1))
        while True:
            content = _IN_STRING.match(self._pending)
            self._emit(self._take(content.end() if content else 0))
            if self._pending.startswith('"'):
                self._emit(self._take(1))
                return
            yield

    def _bare_string(self, end: str, space: str = "") -> Parsing[None]:
        """Streams the text before `end` as a JSON string, without the `space` that may come just before `end`."""
        self._emit('"')
        while end not in self._pending:
            prefixes = (each[:length] for each in (end, space + end) for length in range(len(each)))
            held_back = max(len(each) for each in prefixes if self._pending.endswith(each))
            self._emit(_escaped(self._take(len(self._pending) - held_back)))
            yield
        self._emit(_escaped(self._take_before(end, space)) + '"')

    def _string_or_json(self, end: str, space: str, root: Schema, node: object) -> Parsing[None]:
        """Reads a value of several possible types. It is a string unless it is other JSON that the schema allows."""
        while end not in self._pending:
            yield
        text = self._take_before(end, space)
        try:
            value = json.loads(text)
            is_json = not isinstance(value, str) and may_be(root, node, value)
            self._emit(json.dumps(value, allow_nan=False) if is_json else _json(text))
        except (ValueError, RecursionError):
            self._emit(_json(text))

    def _expect(self, expected: str) -> Parsing[re.Match[str]]:
        """Waits until the pending text starts with a match of this pattern, and consumes the match."""
        while not (match := re.match(expected, self._pending)):
            yield
        self._take(match.end())
        return match

    def _take(self, length: int) -> str:
        taken = self._pending[:length]
        self._pending = self._pending[length:]
        return taken

    def _take_before(self, end: str, space: str) -> str:
        """Consumes the text through `end`, which must have come, and returns it without `space` and `end`."""
        text, _, self._pending = self._pending.partition(end)
        return text.removesuffix(space)

    def _emit(self, arguments: str) -> None:
        """Adds text to the current call's arguments. What one `feed` adds to a call goes in one piece."""
        if self._pieces and self._pieces[-1].name is None:
            last = self._pieces[-1]
            self._pieces[-1] = ToolCallPiece(last.index, last.arguments + arguments)
        elif arguments:
            self._pieces.append(ToolCallPiece(self._index, arguments))


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    """Returns the text as it stands between the quotes of a JSON string."""
    return _json(text)[1:-1]
