"""Builds the grammar that holds a model, once it has begun a tool call, to a tool's name and parameters."""

from collections.abc import Sequence

from llmrun.chat.lark import Lark, literal, per_character
from llmrun.chat.schema_rewriting import for_grammar
from llmrun.chat.tool_calls.call_format import CallFormat, pieces
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.pairs_grammar import PairsGrammar

_MAX_TAIL_PIECES = 48  # each takes a nested rule
# A tool whose schema has none of these takes no arguments.
_ARGUMENT_KEYWORDS = (
    "properties",
    "additionalProperties",
    "patternProperties",
    "required",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
)


def calls_after_lead(lark: Lark, format: CallFormat, tools: Sequence[Tool], parallel: bool) -> str:
    """Returns the grammar of all that follows the lead: one call or more, and then any prefix of the tail."""
    head = per_character(format.head)
    call = lark.rule(" | ".join(f"{literal(tool.name)} {head} {_arguments(lark, format, tool)}" for tool in tools))
    tail = '""'
    for piece in reversed(pieces(format.tail)[:_MAX_TAIL_PIECES]):
        tail = lark.rule(f"({per_character(piece)} {tail})?")
    more = ""
    if parallel and format.separator is not None:
        more = f"({per_character(format.separator)} {call})*"
    return f"{call} {more} {tail}"


def _arguments(lark: Lark, format: CallFormat, tool: Tool) -> str:
    schema = for_grammar(tool.parameters, strict=tool.strict)
    if not any(schema.get(key) for key in _ARGUMENT_KEYWORDS):
        schema["additionalProperties"] = False
    if format.pairs:
        return PairsGrammar(lark, format.pairs, schema, tool.strict).arguments()
    return lark.json(schema, tool.strict)
