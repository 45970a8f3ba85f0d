"""Writes grammars in llguidance's dialect of Lark."""

import json
import re

from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls.call_format import PLACEHOLDER_PATTERNS
from llmrun.types.constraints import ON_ONE_LINE

ANY_TEXT = "/(?s:.*)/"

_ESCAPES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", r"\/": r"\/", "/": r"\/", "\n": r"\n", "\r": r"\r"}


class Lark:
    """Collects the rules of one grammar. Its methods return rule names, for use in the bodies of later rules."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, attributes: str = "") -> str:
        """Returns the name of a rule with this body, and defines it unless an equal one exists."""
        key = (body, attributes)
        if key not in self._names:
            name = self.new_name()
            self._names[key] = name
            self.define(f"{name}{attributes}", body)
        return self._names[key]

    def new_name(self) -> str:
        """Reserves a name for `define`, so that a rule can refer to itself."""
        self._rules.append("")  # names are numbered by the length of this list
        return f"r{len(self._rules)}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def up_to(self, terminal: str) -> str:
        """Returns a rule for the shortest text that matches the terminal."""
        return self.rule(terminal, "[lazy]")

    def json(self, schema: Schema, strict: bool) -> str:
        """Returns a rule for JSON on one line. A space after commas and colons is optional, since models differ."""
        options = ON_ONE_LINE | {"item_separator": ", ?", "key_separator": ": ?"}
        options |= {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def with_start(self, body: str) -> str:
        """Returns the grammar's source, with this body as its start rule."""
        return "\n".join([f"start: {body}", *filter(None, self._rules)])


def literal(text: str) -> str:
    """Returns a terminal that matches the text as one lexeme."""
    return json.dumps(text, ensure_ascii=False)


def per_character(text: str) -> str:
    """Returns terminals that match the text a character at a time, and a pattern for each of its placeholders.

    The lexer never backtracks, and so couldn't choose between longer lexemes that start alike.
    """
    return (
        " ".join(f"/{PLACEHOLDER_PATTERNS[each]}/" if each in PLACEHOLDER_PATTERNS else literal(each) for each in text)
        or '""'
    )


def regex(pattern: str) -> str:
    """Returns a terminal for the pattern, with JavaScript's meaning of digits and letters, as in JSON Schema."""
    return "/" + re.sub(r"\\.|[/\n\r]", lambda match: _ESCAPES.get(match[0], match[0]), pattern) + "/"
