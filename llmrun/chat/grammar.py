"""The grammar of a whole reply: its reasoning, and then its answer or its tool calls."""

from collections.abc import Sequence

from llmrun.chat.lark import ANY_TEXT, Lark, spelt, whole
from llmrun.chat.output_parser import Outline
from llmrun.chat.schemas import for_grammar
from llmrun.chat.tool_calls.call_format import CallFormat, pieces
from llmrun.chat.tool_calls.definitions import Tool
from llmrun.chat.tool_calls.pairs_grammar import PairsGrammar
from llmrun.types.constraints import Constraint, ResponseFormat

_SPACE = '(" " | "\\n"){0,3}'
_TAIL_PIECES = 48
_OPEN_KEYS = frozenset(("additionalProperties", "patternProperties", "required", "$ref", "anyOf", "oneOf", "allOf"))


def constraint_for(outline: Outline, answer: ResponseFormat | None) -> Constraint | None:
    if not (outline.tools or answer):
        return None
    lark = Lark()
    return Constraint(
        lark.with_start(_free(lark, outline) if outline.is_free else _bound(lark, outline, answer)), answer
    )


def without_calls(formats: Sequence[CallFormat]) -> Constraint:
    starts = ("/\\s*/" if each.is_anchored else ANY_TEXT for each in formats)
    calls = " | ".join(f"{start} {whole(each.trigger)}" for start, each in zip(starts, formats, strict=True))
    return Constraint(f"start: TEXT\nTEXT: {ANY_TEXT} & ~(({calls}) {ANY_TEXT})")


def _free(lark: Lark, outline: Outline) -> str:
    """Any text, until it holds a trigger."""
    options, reasoning = [lark.rule(ANY_TEXT)], outline.reasoning
    start = f"({ANY_TEXT} {whole(reasoning.close)})?" if reasoning else ""
    for format in outline.formats:
        calls, before = _calls(lark, format, outline), f"{start} /\\s*/" if format.is_anchored else ANY_TEXT
        if reasoning and not format.is_anchored and format.plain_lead != format.trigger:
            opened = ANY_TEXT if outline.is_reasoning else f"/\\s*/ {whole(reasoning.open)} {ANY_TEXT}"
            thinking = f"(({opened}) & ~({ANY_TEXT} {whole(reasoning.close)} {ANY_TEXT}))"
            before, rest = f"({ANY_TEXT} & ~{thinking})", format.lead.removeprefix(format.plain_lead)
            options.append(f"{lark.up_to(f'{thinking} {whole(format.plain_lead)}')} {spelt(rest)} {calls}")
        lead = f"{lark.up_to(f'{before} {whole(format.trigger)}')} {spelt(format.lead.removeprefix(format.trigger))}"
        options.append(f"{lead} {calls}")
    return " | ".join(options)


def _bound(lark: Lark, outline: Outline, answer: ResponseFormat | None) -> str:
    options = [f"{_SPACE} {spelt(format.lead)} {_calls(lark, format, outline)}" for format in outline.formats]
    if answer:
        options.append(f"{_SPACE} {spelt(outline.text_lead)} {_SPACE} @answer" if outline.text_lead else "@answer")
    body = lark.rule(" | ".join(options))
    if not (reasoning := outline.reasoning):
        return body
    thought = f"{lark.up_to(f'{ANY_TEXT} {whole(reasoning.close)}')} {_SPACE}"
    return f"{thought} {body}" if outline.is_reasoning else f"({_SPACE} {spelt(reasoning.open)} {thought})? {body}"


def _calls(lark: Lark, format: CallFormat, outline: Outline) -> str:
    """After the lead."""
    each_tool = (f"{whole(tool.name)} {spelt(format.head)} {_arguments(lark, format, tool)}" for tool in outline.tools)
    call, tail = lark.rule(" | ".join(each_tool)), '""'
    for piece in reversed(pieces(format.tail)[:_TAIL_PIECES]):
        tail = lark.rule(f"({spelt(piece)} {tail})?")
    more = f"({spelt(format.separator)} {call})*" if outline.parallel and format.separator is not None else ""
    return f"{call} {more} {tail}"


def _arguments(lark: Lark, format: CallFormat, tool: Tool) -> str:
    schema = for_grammar(tool.parameters, tool.strict)
    if not any(schema.get(key) for key in (*_OPEN_KEYS, "properties")):
        schema["additionalProperties"] = False
    if format.pairs:
        return PairsGrammar(lark, format.pairs, schema, tool.strict).arguments()
    return lark.json(schema, tool.strict)
