"""Widens the one spelling that a template prints to all that a model may write and still mean the same calls."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from llmrun.chat.tool_calls.formats.call_format import BareStrings, CallFormat, Pairs
from llmrun.chat.tool_calls.formats.printed_format import MARKER, PrintedFormat, PrintedPairs, exact, loose
from llmrun.text.patterns import SPACE, escape, one_of, optional

# A call that is one JSON object, with the name and the arguments as its members.
_NAME_KEY = re.compile(r'\{(?:\s*"\w+": ?"[^"]*",)?\s*"(\w*name)": ?"$')
_ARGUMENTS_KEY = re.compile(r'",\s*"(\w+)": ?')
_OBJECT_END = re.compile(r'(?:,\s*"\w+": ?"[^"]*")?\s*\}')
_TYPE_MEMBER = f'{SPACE}"type"{SPACE}:{SPACE}"function"'
_ID_MEMBER = rf'{SPACE}"(?:id|tool_call_id)"{SPACE}:{SPACE}(?:"[^"\\\n]{{0,64}}"|[0-9]{{1,9}})'

_MAX_ENDING_PARTS = 24  # each takes a nested group


def usual_format(printed: PrintedFormat) -> CallFormat:
    """Returns a format that allows only what the template prints."""
    literals = replace(printed.literals, is_usual=True)
    format = _format(printed, exact)
    return replace(format, ending=format.tail, literals=literals, is_anchored=printed.lead.startswith("{"))


def spellings_of(printed: PrintedFormat, trigger: str = "") -> tuple[CallFormat, ...]:
    """Returns the formats that are allowed to any model whose template prints this. The first is the template's own.

    `trigger` is for a lead whose first marker also starts other things.
    """
    if _NAME_KEY.search(printed.lead) and _ARGUMENTS_KEY.fullmatch(printed.head) and _OBJECT_END.match(printed.tail):
        return tuple(_object_formats(printed, trigger))
    format = _format(printed, loose, trigger)
    return format, *(() if trigger else _without_outer_marker(printed, format))


def _format(printed: PrintedFormat, spell: Callable[[str], str], trigger: str = "") -> CallFormat:
    lead = printed.lead
    if not trigger and (marker := re.match(f"{MARKER}|<.*", lead.rstrip(), re.DOTALL)):
        trigger = marker[0]
    is_loose = spell is loose
    turn_end = _parts(printed.turn_end)
    return CallFormat(
        trigger=exact(trigger),
        lead=_after(trigger, lead, spell),
        before_name=SPACE if is_loose and re.search(r"[>\]\[\s]$", lead + (printed.separator or "")) else "",
        head=spell(printed.head),
        close=spell(printed.close),
        separator=None if printed.separator is None else spell(printed.separator),
        tail=spell(printed.tail) + _any_start(turn_end, spell),
        ending=_any_start([*_parts(printed.tail), *turn_end], spell),
        literals=printed.literals,
        pairs=_pairs(printed.pairs, spell) if printed.pairs else None,
    )


def _after(start: str, text: str, spell: Callable[[str], str]) -> str:
    """Returns the pattern of the text after its start. White space before the whole is left to the text around."""
    rest = spell(text.removeprefix(start))
    return rest if start else rest.removeprefix(SPACE)


def _pairs(printed: PrintedPairs, spell: Callable[[str], str]) -> Pairs:
    is_loose = spell is loose
    end = printed.close.lstrip()
    bare_strings = None
    if (assign := printed.assign_text) is not None:
        before = assign.removeprefix(assign.rstrip()) if is_loose else ""
        bare_strings = BareStrings(spell(assign), exact(end), (before, printed.close.removesuffix(end)))
    before_key = SPACE if is_loose and not printed.next.endswith(('"', "=", "<")) else ""
    assigns = list(map(spell, printed.assign))
    return Pairs(
        first=spell(printed.first) + before_key,
        next=spell(printed.next) + before_key,
        assign=one_of(assigns) if len(assigns) > 1 else assigns[0],
        close=SPACE + exact(end) if is_loose and end else exact(printed.close),
        bare_strings=bare_strings,
    )


def _object_formats(printed: PrintedFormat, trigger: str) -> Iterator[CallFormat]:
    """Yields the formats of a call that is one JSON object: the name first, the name last, and the name alone."""
    name_key = _NAME_KEY.findall(printed.lead)[0]
    arguments_key = _ARGUMENTS_KEY.findall(printed.head)[0]

    def around_objects(text: str) -> str:
        return _NAME_KEY.sub("{", _OBJECT_END.sub("", text, count=1) if _OBJECT_END.match(text) else text)

    separator = printed.separator and around_objects(printed.separator)
    outer = replace(printed, lead=around_objects(printed.lead), separator=separator, tail=around_objects(printed.tail))
    format = _format(outer, loose, trigger)
    others_before = optional(f"{_ID_MEMBER}{SPACE}," if 'id"' in printed.lead + printed.tail else "")
    others_before += optional(f"{_TYPE_MEMBER}{SPACE},") + SPACE
    before_name = f'{others_before}"{one_of((name_key, "name"))}"{SPACE}:{SPACE}"'
    before_arguments = f'{others_before}"{one_of((arguments_key, "arguments", "parameters"))}"{SPACE}:'
    close = optional(f"{SPACE},{one_of((_ID_MEMBER, _TYPE_MEMBER))}") + SPACE + escape("}")

    def starting_with(member: str) -> CallFormat:
        return replace(
            format,
            lead=format.lead + member,
            before_name="",
            separator=format.separator and format.separator + member,
            is_anchored=outer.lead == "{",
        )

    yield replace(starting_with(before_name), head=f'"{SPACE},{before_arguments}', close=close)
    yield replace(starting_with(before_arguments), head=f"{SPACE},{before_name}", close=f'"{close}', is_name_last=True)
    yield replace(starting_with(before_name), head=f'"{close}', has_arguments=False)


def _without_outer_marker(printed: PrintedFormat, format: CallFormat) -> Iterator[CallFormat]:
    """Yields the format without the marker around its calls, if they have a tag of their own. Models do forget it."""
    outer, *inner = _parts(printed.lead)
    lead = "".join(inner).lstrip()
    *inner_tail, last = _parts(printed.tail)
    if re.fullmatch(MARKER, outer) and lead.startswith("<") and inner_tail:
        variant = _format(
            replace(printed, lead=lead, tail="".join(inner_tail), turn_end=last + printed.turn_end), loose
        )
        if format.head and not re.match(MARKER, lead):  # such as <function=, which code may hold too
            variant = replace(variant, trigger="", lead=variant.whole_lead)
        yield variant


def _parts(text: str) -> list[str]:
    """Splits a text into markers and the texts between them. White space goes with what follows it."""
    return re.findall(rf"\s*(?:{MARKER}|(?:(?!\s*(?:{MARKER}))[\s\S])+)", text.rstrip()) or [""]


def _any_start(parts: list[str], spell: Callable[[str], str]) -> str:
    """Returns a pattern for the first few of the parts, however many."""
    pattern = ""
    for part in reversed(parts[:_MAX_ENDING_PARTS]):
        pattern = optional(spell(part) + pattern)
    return pattern
