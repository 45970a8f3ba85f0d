"""Derives, from the one spelling that a template prints, the others that any model may write for the same calls."""

import re
from dataclasses import replace

from llmrun.chat.tool_calls.formats.call_format import CallFormat, Formats
from llmrun.chat.tool_calls.formats.printed_format import MARKER, PYTHON_PAIRS, PrintedFormat
from llmrun.chat.tool_calls.formats.spellings import loose_format, parts
from llmrun.text.patterns import SPACE, escape, one_of, optional

# The texts of a call that is one JSON object, with the name and the arguments as its members.
_UP_TO_NAME = re.compile(r'\{(?:\s*"\w+": ?"[^"]*",)?\s*"(?P<key>\w*name)": ?"$')
_UP_TO_ARGUMENTS = re.compile(r'",\s*"(?P<key>\w+)": ?')
_OBJECT_END = re.compile(r'^(?:,\s*"\w+": ?"[^"]*")?\s*\}')
# The other members that such an object may have.
_TYPE_MEMBER = f'{SPACE}"type"{SPACE}:{SPACE}"function"'
_ID_MEMBER = rf'{SPACE}"(?:id|tool_call_id)"{SPACE}:{SPACE}(?:"[^"\\\n]{{0,64}}"|[0-9]{{1,9}})'


def variants_of(printed: PrintedFormat) -> Formats:
    """Returns the formats that are allowed to any model whose template prints this. The first is the template's own."""
    name = _UP_TO_NAME.search(printed.lead)
    arguments = _UP_TO_ARGUMENTS.fullmatch(printed.head)
    if name and arguments and _OBJECT_END.match(printed.tail):
        return _object_formats(printed, name["key"], arguments["key"])
    if printed.pairs is PYTHON_PAIRS:
        return (_python_format(printed),)
    own = loose_format(printed)
    unwrapped = _without_outer_marker(printed)
    return (own, unwrapped) if unwrapped else (own,)


def _object_formats(printed: PrintedFormat, name_key: str, arguments_key: str) -> Formats:
    """Returns the formats of a call that is one JSON object: the name first, the name last, and the name alone."""
    outer = replace(
        printed,
        lead=_without_members(printed.lead),
        separator=printed.separator and _without_members(printed.separator),
        tail=_without_members(printed.tail),
    )
    format = replace(loose_format(outer), before_name="", is_anchored=outer.lead == "{")

    has_ids = 'id"' in printed.lead + printed.tail
    id_before = optional(f"{_ID_MEMBER}{SPACE},") if has_ids else ""
    others_before = id_before + optional(f"{_TYPE_MEMBER}{SPACE},") + SPACE
    up_to_name = f'{others_before}"{one_of((name_key, "name"))}"{SPACE}:{SPACE}"'
    up_to_arguments = f'{others_before}"{one_of((arguments_key, "arguments", "parameters"))}"{SPACE}:'
    end = optional(f"{SPACE},{one_of((_ID_MEMBER, _TYPE_MEMBER))}") + SPACE + escape("}")

    name_first = _starting_with(format, up_to_name)
    name_last = _starting_with(format, up_to_arguments)
    return (
        replace(name_first, head=f'"{SPACE},{up_to_arguments}', close=end),
        replace(name_last, head=f"{SPACE},{up_to_name}", close=f'"{end}', is_name_last=True),
        replace(name_first, head=f'"{end}', has_arguments=False),
    )


def _without_members(text: str) -> str:
    """Returns a fixed text without the end of the call before it, and with only the brace of the call after it."""
    return _UP_TO_NAME.sub("{", _OBJECT_END.sub("", text))


def _starting_with(format: CallFormat, pattern: str) -> CallFormat:
    """Returns the format with the pattern at the start of each call."""
    return replace(format, lead=format.lead + pattern, separator=format.separator and format.separator + pattern)


def _python_format(printed: PrintedFormat) -> CallFormat:
    """Returns the format of a call as in Python, which may have spaces around `=`, and a comma after its arguments."""
    format = loose_format(printed)
    return replace(format.with_pairs(assign=f"{SPACE}="), close=optional(f"{SPACE},") + format.close)


def _without_outer_marker(printed: PrintedFormat) -> CallFormat | None:
    """Returns the format without the marker around its calls, if they have a tag of their own. Models do forget it."""
    opening, *inner_lead = parts(printed.lead)
    *inner_tail, closing = parts(printed.tail)
    lead = "".join(inner_lead).lstrip()
    if not (re.fullmatch(MARKER, opening) and lead.startswith("<") and inner_tail):
        return None
    format = loose_format(replace(printed, lead=lead, tail="".join(inner_tail), turn_end=closing + printed.turn_end))
    if format.head and not re.match(MARKER, lead):  # such as <function=, which code may hold too
        return format.without_trigger()
    return format
