"""Turns the fixed texts that a template prints into patterns: for just that spelling, or with free white space."""

import re
from collections.abc import Callable
from dataclasses import replace

from llmrun.chat.tool_calls.formats.call_format import BareStrings, CallFormat, Pairs
from llmrun.chat.tool_calls.formats.printed_format import MARKER, PrintedFormat, PrintedPairs, exact, loose
from llmrun.text.patterns import SPACE, one_of, optional

Spell = Callable[[str], str]
"""Gives the pattern of a fixed text. It is `exact` or `loose`."""

# A marker, or the text up to the next one. White space goes with what follows it.
_PART = re.compile(rf"\s*(?:{MARKER}|(?:(?!\s*(?:{MARKER})).)+)", re.DOTALL)
_ENDS_WITH_SIGN = re.compile(r"[>\]\[\s]$")  # so that white space after it is not a part of a name
_MAX_OPTIONAL_PARTS = 24  # each takes a nested group


def usual_format(printed: PrintedFormat) -> CallFormat:
    """Returns a format that allows only what the template prints."""
    format = _format(printed, exact, _own_trigger(printed.lead))
    return replace(
        format,
        ending=format.tail,
        literals=replace(printed.literals, is_usual=True),
        pairs=_usual_pairs(printed.pairs) if printed.pairs else None,
        is_anchored=printed.lead.startswith("{"),
    )


def loose_format(printed: PrintedFormat, trigger: str = "") -> CallFormat:
    """Returns a format in which white space is free wherever it can't change the meaning.

    `trigger` is for a lead whose first marker also starts other things.
    """
    before_name = printed.separator or printed.lead
    return replace(
        _format(printed, loose, trigger or _own_trigger(printed.lead)),
        before_name=SPACE if _ENDS_WITH_SIGN.search(before_name) else "",
        pairs=_loose_pairs(printed.pairs) if printed.pairs else None,
    )


def parts(text: str) -> list[str]:
    """Splits a text into markers and the texts between them. There is at least one part, which may be empty."""
    return _PART.findall(text.rstrip()) or [""]


def _format(printed: PrintedFormat, spell: Spell, trigger: str) -> CallFormat:
    """Returns a format with the patterns that stand around the arguments."""
    lead = spell(printed.lead.removeprefix(trigger))
    if not trigger:
        lead = lead.removeprefix(SPACE)  # which is left to the text before the call
    turn_end = parts(printed.turn_end)
    return CallFormat(
        trigger=exact(trigger),
        lead=lead,
        before_name="",
        head=spell(printed.head),
        close=spell(printed.close),
        separator=None if printed.separator is None else spell(printed.separator),
        tail=spell(printed.tail) + _first_few(turn_end, spell),
        ending=_first_few([*parts(printed.tail), *turn_end], spell),
        literals=printed.literals,
    )


def _own_trigger(lead: str) -> str:
    """Returns the marker that starts the lead, or all of a lead that is an unfinished tag, or else nothing."""
    if marker := re.match(MARKER, lead):
        return marker[0]
    return lead.rstrip() if lead.startswith("<") else ""


def _first_few(texts: list[str], spell: Spell) -> str:
    """Returns a pattern for the first few of the texts, however many."""
    pattern = ""
    for text in reversed(texts[:_MAX_OPTIONAL_PARTS]):
        pattern = optional(spell(text) + pattern)
    return pattern


def _usual_pairs(printed: PrintedPairs) -> Pairs:
    bare_strings = None
    if printed.assign_text is not None:
        end = printed.close.lstrip()
        bare_strings = BareStrings(exact(printed.assign_text), exact(end), ("", printed.close.removesuffix(end)))
    return Pairs(exact(printed.first), exact(printed.next), _assign(printed, exact), exact(printed.close), bare_strings)


def _loose_pairs(printed: PrintedPairs) -> Pairs:
    end = printed.close.lstrip()
    bare_strings = None
    if (assign := printed.assign_text) is not None:
        # What the template prints around a string, such as Qwen's line breaks, is not a part of it.
        padding = (assign.removeprefix(assign.rstrip()), printed.close.removesuffix(end))
        bare_strings = BareStrings(loose(assign), exact(end), padding)
    is_key_in_tag = printed.next.endswith(('"', "=", "<"))
    before_key = "" if is_key_in_tag else SPACE
    return Pairs(
        first=loose(printed.first) + before_key,
        next=loose(printed.next) + before_key,
        assign=_assign(printed, loose),
        close=SPACE + exact(end) if end else "",
        bare_strings=bare_strings,
    )


def _assign(printed: PrintedPairs, spell: Spell) -> str:
    """Returns the pattern between a key and a value. A lone one gets no group, so it can equal that of strings."""
    first, *others = map(spell, printed.assign)
    return one_of((first, *others)) if others else first
