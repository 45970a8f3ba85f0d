"""Writes grammars in llguidance's dialect of Lark."""

import json
import re

from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls.call_format import HOLES
from llmrun.types.constraints import ON_ONE_LINE

ANY_TEXT = "/(?s:.*)/"

_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", r"\/": r"\/", "/": r"\/", "\n": r"\n", "\r": r"\r"}


class Lark:
    def __init__(self) -> None:
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, attributes: str = "") -> str:
        """Its name."""
        if (body, attributes) not in self._names:
            self._names[body, attributes] = name = self.new_name()
            self.define(f"{name}{attributes}", body)
        return self._names[body, attributes]

    def new_name(self) -> str:
        self._rules.append("")
        return f"r{len(self._rules)}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def up_to(self, terminal: str) -> str:
        """The shortest text that matches."""
        return self.rule(terminal, "[lazy]")

    def json(self, schema: Schema, strict: bool) -> str:
        """On one line, with a space after commas and colons or none, as each model likes."""
        options = ON_ONE_LINE | {"item_separator": ", ?", "key_separator": ": ?"}
        options |= {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def with_start(self, body: str) -> str:
        return "\n".join([f"start: {body}", *filter(None, self._rules)])


def whole(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def spelt(text: str) -> str:
    """A character at a time. The lexer never goes back, and so couldn't choose between texts that start alike."""
    return " ".join(f"/{HOLES[each]}/" if each in HOLES else whole(each) for each in text) or '""'


def regex(pattern: str) -> str:
    """With JavaScript's meaning of digits and letters, as in JSON Schema."""
    return "/" + re.sub(r"\\.|[/\n\r]", lambda match: _ASCII.get(match[0], match[0]), pattern) + "/"
