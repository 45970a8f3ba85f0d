"""Parses values as they stream in, and gives them as JSON in whatever way they are written.

Parsers here are generators, so that they can stop at any character and go on when more text has come. A grammar holds
the model to the format, so the text can be unfinished but not wrong.
"""

import json
import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from llmrun.chat.tool_calls.formats.call_format import Literals
from llmrun.text import patterns

T = TypeVar("T")
Parsing = Generator[None, None, T]
"""A step of a parser, which yields whenever it needs more text."""
Emit = Callable[[str], None]

_IN_JSON_STRING = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
_IN_PYTHON_STRING = re.compile(r"""[^"'\\]*""")
_PYTHON_QUOTE = r"""["]{3}|[']{3}|["']"""
_ESCAPE = r"(?s)\\(?:u[dD][89abAB]..\\u....|u....|U........|x..|.)"
_WORD = r"[\w.+-]+"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Scanner:
    """Holds the text that has come, and has not been parsed."""

    def __init__(self, pending: str = "", is_last: bool = False) -> None:
        self.pending = pending
        self.is_last = is_last  # no more will come

    def take(self, length: int) -> str:
        taken = self.pending[:length]
        self.pending = self.pending[length:]
        return taken

    def take_match(self, pattern: re.Pattern[str]) -> str:
        """Consumes and returns what the pattern matches of the text so far."""
        match = pattern.match(self.pending)
        return self.take(match.end() if match else 0)

    def peek(self, pattern: str) -> Parsing[patterns.Match | None]:
        """Waits until no more text could change the pattern's match at the start, and returns that, if there is one."""
        while not self.is_last and patterns.is_undecided(pattern, self.pending):
            yield
        return patterns.match(pattern, self.pending)

    def accept(self, pattern: str) -> Parsing[patterns.Match | None]:
        """Does what `peek` does, and consumes the match."""
        match = yield from self.peek(pattern)
        self.take(match.end() if match else 0)
        return match

    def expect(self, pattern: str) -> Parsing[patterns.Match]:
        """Consumes a match of the pattern, and never returns without one."""
        while not (match := (yield from self.accept(pattern))):
            yield
        return match

    def up_to(self, end: str, emit: Emit) -> Parsing[None]:
        """Emits the text before the first match of the pattern as soon as it is certain, and consumes the match."""
        while True:
            at, match = patterns.first_match(end, self.pending, self.is_last)
            if match or not self.is_last:  # a reply that was cut off may stop inside the end
                emit(self.take(at))
            if match:
                self.take(len(match[0]))
                return
            yield


class ValueParser:
    """Reads values from a scanner. `keys` are those that may have a colon in them though they have no quotes."""

    def __init__(self, scanner: Scanner, emit: Emit, literals: Literals, keys: Collection[str] = ()) -> None:
        self._scanner = scanner
        self._emit = emit
        self._literals = literals
        self._bare_key = f"{patterns.any_text_of(keys)}(?=\\s*:)|[^:]+"

    def value(self) -> Parsing[None]:
        """Reads one value, and drops the white space before it."""
        scanner = self._scanner
        quote = patterns.escape(self._literals.quote)
        open_brackets: list[str] = []
        expects_key = False
        yield from scanner.accept(r"\s+")
        while True:
            while not scanner.pending:
                yield
            character = scanner.pending[0]
            if quote and (yield from scanner.accept(quote)):
                yield from self.bare_string(quote)
            elif character in "\"'" and self._literals.is_python:
                yield from self._python_string()
            elif character == '"':
                yield from self._json_string()
            elif quote and expects_key and not character.isspace() and character != "}":
                key = yield from scanner.expect(self._bare_key)
                self._emit(as_json(key[0].rstrip()))
            elif word := (yield from scanner.accept(_WORD)):  # a number, true, false or null
                self._emit(_PYTHON_WORDS.get(word[0], word[0]))
            else:
                if character in "{[":
                    open_brackets.append(character)
                elif character in "}]" and open_brackets:
                    open_brackets.pop()
                self._emit(scanner.take(1))
            if not character.isspace():
                expects_key = character in "{," and open_brackets[-1:] == ["{"]
            if not open_brackets:
                return

    def bare_string(self, end: str) -> Parsing[None]:
        """Streams the text before the pattern `end` as a JSON string."""
        self._emit('"')
        yield from self._scanner.up_to(end, self._emit_escaped)
        self._emit('"')

    def _json_string(self) -> Parsing[None]:
        scanner = self._scanner
        self._emit(scanner.take(1))
        while True:
            self._emit(scanner.take_match(_IN_JSON_STRING))
            if scanner.pending.startswith('"'):
                self._emit(scanner.take(1))
                return
            yield

    def _python_string(self) -> Parsing[None]:
        scanner = self._scanner
        quote = (yield from scanner.expect(_PYTHON_QUOTE))[0]
        self._emit('"')
        while True:
            self._emit_escaped(scanner.take_match(_IN_PYTHON_STRING))
            if not scanner.pending:
                yield
            elif scanner.pending.startswith("\\"):
                escape = yield from scanner.expect(_ESCAPE)
                self._emit_escaped(_unescaped(escape[0]))
            elif (yield from scanner.accept(quote)):
                self._emit('"')
                return
            else:  # another quote than that which ends the string
                self._emit_escaped(scanner.take(1))

    def _emit_escaped(self, text: str) -> None:
        self._emit(as_json(text)[1:-1])


def parsed(text: str, literals: Literals) -> object:
    """Returns the value that the whole text spells. Raises ValueError if it spells none."""
    scanner = Scanner(text, is_last=True)
    parts: list[str] = []
    is_finished = next(ValueParser(scanner, parts.append, literals).value(), True)
    if not is_finished or scanner.pending.strip():
        raise ValueError("The text is not one value.")
    return json.loads("".join(parts).encode())  # half of a surrogate pair can't be encoded, and so can't be sent on


def as_json(value: object) -> str:
    """Returns a value as JSON. Raises ValueError for a number that JSON doesn't have."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _unescaped(escape: str) -> str:
    """Returns what an escape of Python or of JSON means. Any other stands for itself."""
    try:
        if escape[1] in "xU":
            return chr(int(escape[2:], 16))
        return "'" if escape[1] == "'" else str(json.loads(f'"{escape}"'))
    except (ValueError, OverflowError):
        return escape
