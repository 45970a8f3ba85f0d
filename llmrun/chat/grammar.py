"""Builds the grammar of a whole reply: its reasoning, and then its answer or its tool calls."""

from collections.abc import Sequence

from llmrun.chat.lark import ANY_TEXT, Lark, literal, per_character
from llmrun.chat.output_parser import Outline
from llmrun.chat.tool_calls.call_format import CallFormat
from llmrun.chat.tool_calls.call_grammar import calls_after_lead
from llmrun.types.constraints import Constraint, ResponseFormat

_SPACE = '(" " | "\\n"){0,3}'  # bounded, or a model could write white space without end


def constraint_for(outline: Outline, response_format: ResponseFormat | None) -> Constraint | None:
    """Returns the constraint that holds a reply to its outline, or None if any text will do."""
    if not (outline.tools or response_format):
        return None
    lark = Lark()
    start = _free_text_or_calls(lark, outline) if outline.is_free else _answer_or_calls(lark, outline, response_format)
    return Constraint(lark.with_start(start), response_format)


def without_calls(formats: Sequence[CallFormat]) -> Constraint:
    """Returns a constraint that allows any text but the start of a tool call, for `tool_choice="none"`."""
    starts = ("/\\s*/" if each.is_anchored else ANY_TEXT for each in formats)
    calls = " | ".join(f"{start} {literal(each.trigger)}" for start, each in zip(starts, formats, strict=True))
    return Constraint(f"start: TEXT\nTEXT: {ANY_TEXT} & ~(({calls}) {ANY_TEXT})")


def _free_text_or_calls(lark: Lark, outline: Outline) -> str:
    """Returns a lazy grammar: any text is allowed until it holds a trigger, and only valid calls after that."""
    options = [lark.rule(ANY_TEXT)]
    reasoning = outline.reasoning
    optional_reasoning = f"({ANY_TEXT} {literal(reasoning.close)})?" if reasoning else ""
    for format in outline.formats:
        calls = calls_after_lead(lark, format, outline.tools, outline.parallel)
        before = f"{optional_reasoning} /\\s*/" if format.is_anchored else ANY_TEXT
        if reasoning and not format.is_anchored and format.plain_lead != format.trigger:
            # Reasoning may only mention the trigger, so there it takes the whole lead to begin a call.
            opened = ANY_TEXT if outline.is_reasoning else f"/\\s*/ {literal(reasoning.open)} {ANY_TEXT}"
            still_reasoning = f"(({opened}) & ~({ANY_TEXT} {literal(reasoning.close)} {ANY_TEXT}))"
            before = f"({ANY_TEXT} & ~{still_reasoning})"
            up_to_lead = lark.up_to(f"{still_reasoning} {literal(format.plain_lead)}")
            options.append(f"{up_to_lead} {per_character(format.lead.removeprefix(format.plain_lead))} {calls}")
        up_to_trigger = lark.up_to(f"{before} {literal(format.trigger)}")
        options.append(f"{up_to_trigger} {per_character(format.lead.removeprefix(format.trigger))} {calls}")
    return " | ".join(options)


def _answer_or_calls(lark: Lark, outline: Outline, response_format: ResponseFormat | None) -> str:
    """Returns a grammar in which only the reasoning is free. Calls or a formatted answer must follow it."""
    options = []
    for format in outline.formats:
        calls = calls_after_lead(lark, format, outline.tools, outline.parallel)
        options.append(f"{_SPACE} {per_character(format.lead)} {calls}")
    if response_format and outline.text_lead:
        options.append(f"{_SPACE} {per_character(outline.text_lead)} {_SPACE} @answer")
    elif response_format:
        options.append("@answer")
    body = lark.rule(" | ".join(options))
    reasoning = outline.reasoning
    if not reasoning:
        return body
    rest_of_reasoning = f"{lark.up_to(f'{ANY_TEXT} {literal(reasoning.close)}')} {_SPACE}"
    if outline.is_reasoning:
        return f"{rest_of_reasoning} {body}"
    return f"({_SPACE} {per_character(reasoning.open)} {rest_of_reasoning})? {body}"
