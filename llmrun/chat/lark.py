"""Writes grammars in llguidance's dialect of Lark.

Its lexer takes the longest lexeme, and never backtracks. So where one lexeme is the start of another that is allowed in
the same place, the very next character must decide between them. A lazy lexeme wins as soon as it matches.
"""

import json
import re

from llmrun.chat.schemas import Schema
from llmrun.types.constraints import ON_ONE_LINE, Fallback

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
# llguidance sees at once that nothing lies outside this. For ANY_TEXT it would search for that, at times for minutes.
_ANY_BYTES = '~("a" & "b")'

_ESCAPES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", r"\/": r"\/", "/": r"\/"}
_ESCAPES |= {chr(code): rf"\x{code:02x}" for code in (*range(0x20), 0x7F)}


class Lark:
    """Collects the rules of one grammar. Its methods return names, for use in the bodies of later rules."""

    def __init__(self) -> None:
        self._definitions: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self.fallbacks: list[Fallback] = []

    def rule(self, body: str, attributes: str = "", fallback: str = "") -> str:
        """Returns the name of a rule with this body, and defines it unless an equal one exists.

        If llguidance can't compile the body, the `fallback` takes its place. Such a body must refer to no other name.
        """
        key = (body, attributes + fallback)
        if key not in self._names:
            name = self._names[key] = self.new_name()
            self.define(name + attributes, body)
            if fallback:
                self.fallbacks.append(Fallback(name, self._definitions[-1], f"{name}{attributes}: {fallback}"))
        return self._names[key]

    def terminal(self, body: str) -> str:
        """Returns the name of one lexeme for the whole body, which may refer only to other terminals."""
        key = (body, "terminal")
        if key not in self._names:
            self._names[key] = self.new_name().upper()
            self.define(self._names[key], body)
        return self._names[key]

    def pattern(self, pattern: str) -> str:
        """Returns a terminal for a regular expression, which may be empty."""
        return self.terminal(regex(pattern)) if pattern else NOTHING

    def new_name(self) -> str:
        """Reserves a name for `define`, so that a rule can refer to itself."""
        self._definitions.append("")  # names are numbered by the length of this list
        return f"r{len(self._definitions)}"

    def define(self, name: str, body: str) -> None:
        self._definitions.append(f"{name}: {body}")

    def up_to(self, terminal: str, fallback: str = "") -> str:
        """Returns a rule for the shortest text that matches the terminal."""
        return self.rule(terminal, "[lazy]", fallback)

    def json(self, schema: Schema, strict: bool, fallback: str = "") -> str:
        """Returns a rule for JSON on one line, with its keys in the schema's order."""
        options = ON_ONE_LINE | {"item_separator": ", ?", "key_separator": ": ?"}
        options |= {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}", fallback="" if strict else fallback)

    def with_start(self, body: str) -> str:
        """Returns the grammar's source, with this body as its start rule."""
        return "\n".join([f"start: {body}", *filter(None, self._definitions)])


def literal(text: str) -> str:
    """Returns a terminal that matches the text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """Returns a terminal for the pattern, with JavaScript's meaning of digits and letters, as in JSON Schema."""
    return "/" + re.sub(r"\\.|[/\x00-\x1f\x7f]", lambda match: _ESCAPES.get(match[0], match[0]), pattern) + "/"


def without(terminal: str) -> str:
    """Returns a terminal for any text in which that one doesn't occur."""
    return not_starting_with(f"{ANY_TEXT} {terminal}")


def not_starting_with(terminal: str) -> str:
    """Returns a terminal for any text that doesn't start with that one."""
    return f"({ANY_TEXT} & ~(({terminal}) {_ANY_BYTES}))"
