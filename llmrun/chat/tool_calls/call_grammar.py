"""Builds the grammar that holds a model, once it has begun a tool call, to a tool's name and parameters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from llmrun.chat.lark import NOTHING, Lark, literal
from llmrun.chat.schema_alternatives import typed_alternatives
from llmrun.chat.schema_queries import members_of
from llmrun.chat.schema_rewriting import for_grammar
from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.formats.call_format import JSON, CallFormat, Literals, Opening, Pairs
from llmrun.chat.tool_calls.pairs_grammar import PairsGrammar
from llmrun.chat.tool_calls.value_grammar import ValueGrammar

# A tool that is not open, and whose schema has none of these, takes no arguments.
_ARGUMENT_KEYWORDS = (
    "properties",
    "patternProperties",
    "required",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
)


class CallGrammar:
    """Adds the rules for one request's calls to a grammar.

    `after_call` gives the grammar of all that may follow a call in a format.
    """

    def __init__(self, lark: Lark, tools: Sequence[Tool], after_call: Callable[[CallFormat], str]) -> None:
        self._lark = lark
        self._tools = tools
        self._after_call = after_call
        self._schemas = {tool.name: _schema_of(tool) for tool in tools}
        self._arguments: dict[tuple[str, Literals, Pairs | None], str] = {}
        self._calls: dict[CallFormat, str | None] = {}

    def from_opening(self, before: str, opening: Opening) -> Iterator[str]:
        """Yields the grammars of the rest of a reply in which the opening follows the terminal `before`."""
        lark = self._lark
        format = opening.format
        start = f"{before} {lark.pattern(opening.pattern)}"
        if opening.needs_name:
            for tool in self._tools:
                named = lark.up_to(f"{start} {self._name(format, tool)}")
                yield f"{named} {self._after_head(format, tool)} {self._after_call(format)}"
        elif call := self._call(format):
            up_to_opening = NOTHING if start == f"{NOTHING} {NOTHING}" else lark.up_to(start)
            yield f"{up_to_opening} {lark.pattern(opening.rest_of_lead)} {call} {self._after_call(format)}"

    def _call(self, format: CallFormat) -> str | None:
        """Returns the rule for a call of any tool, or None if the format suits none of them."""
        if format not in self._calls:
            options = []
            for tool in self._tools:
                if format.is_name_last:
                    name = self._lark.terminal(f"{self._lark.pattern(format.head)} {self._closed_name(format, tool)}")
                    options.append(f"{self._arguments_of(format, tool)} {name}")
                elif format.has_arguments or not self._needs_arguments(tool):
                    options.append(f"{self._name(format, tool)} {self._after_head(format, tool)}")
            self._calls[format] = self._lark.rule(" | ".join(options)) if options else None
        return self._calls[format]

    def _name(self, format: CallFormat, tool: Tool) -> str:
        """Returns one lexeme for a tool's name with what stands around it, since one name may start another."""
        lark = self._lark
        return lark.terminal(f"{lark.pattern(format.before_name)} {literal(tool.name)} {lark.pattern(format.head)}")

    def _closed_name(self, format: CallFormat, tool: Tool) -> str:
        return f"{literal(tool.name)} {self._lark.pattern(format.close)}"

    def _after_head(self, format: CallFormat, tool: Tool) -> str:
        arguments = self._arguments_of(format, tool) if format.has_arguments else ""
        return f"{self._lark.pattern(format.open)} {arguments} {self._lark.pattern(format.close)}"

    def _needs_arguments(self, tool: Tool) -> bool:
        return all(members_of(each).required for each in _objects(self._schemas[tool.name]))

    def _arguments_of(self, format: CallFormat, tool: Tool) -> str:
        key = (tool.name, format.literals, format.pairs)
        if key not in self._arguments:
            self._arguments[key] = self._new_arguments(format, self._schemas[tool.name], tool.strict)
        return self._arguments[key]

    def _new_arguments(self, format: CallFormat, schema: Schema, strict: bool) -> str:
        lark = self._lark
        if format.pairs:
            return PairsGrammar(lark, format.pairs, format.literals, schema, strict).arguments(_objects(schema))
        if format.literals == replace(JSON, is_usual=True):
            return lark.json(schema, strict=False, fallback=lark.json({"type": "object"}, strict=True))
        values = ValueGrammar(lark, format.literals, schema, strict)
        objects = " | ".join(map(values.typed, _objects(schema)))
        values.finish()
        return lark.rule(f"{values.space} ({objects})")


def _schema_of(tool: Tool) -> Schema:
    schema = for_grammar(tool.parameters)
    if not (tool.is_open or any(schema.get(key) for key in _ARGUMENT_KEYWORDS)):
        schema["additionalProperties"] = False
    return schema


def _objects(schema: Schema) -> list[Schema]:
    """Returns the alternatives of a tool's schema that are objects, as its arguments must be."""
    return [each for each in typed_alternatives(schema, schema) if each["type"] == "object"] or [{"type": "object"}]
