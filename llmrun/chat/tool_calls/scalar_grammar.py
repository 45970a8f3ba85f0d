"""Builds the grammar of a tool's strings, numbers, booleans and nulls, in every spelling that a format has."""

import json
import re
from collections.abc import Collection, Iterator

from llmrun.chat.lark import ANY_TEXT, Lark, literal, regex, without
from llmrun.chat.schema_queries import limits_of
from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls.formats.call_format import Literals
from llmrun.errors import ArgumentError
from llmrun.text.patterns import escape, one_of

_HEX = "[0-9a-fA-F]"
# Half of a surrogate pair is no character, and couldn't be sent on.
_UNICODE_ESCAPE = (
    rf"\\u(?:[0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_JSON_CHARACTER = rf'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|{_UNICODE_ESCAPE})'
_PYTHON_ESCAPE = rf"""\\["'\\/bfnrt]|\\x{_HEX}{{2}}|\\U00(?:0[1-9a-fA-F]|10){_HEX}{{4}}|{_UNICODE_ESCAPE}"""
_UNKNOWN_ESCAPE = r"\\[^uUx]"  # Python keeps the backslash
_SHORT_ESCAPES = {'"': '"', "'": "'", "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}

_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_TINY_NUMBER = r"[1-9](?:\.[0-9]+)?[eE]-(?:0?[4-9]|[1-9][0-9])"  # below _TINY
_TINY = 1e-3

_INNER_ANCHOR = re.compile(r"[(|:]\^|[^\\]\$[)|]")  # a terminal can't have one
_LENGTHS = frozenset(("minLength", "maxLength"))


def word_pattern(node: Schema, literals: Literals) -> str | None:
    """Returns the pattern of a null, a boolean, or a number from a list, and None for any other node."""
    values = {"null": [None], "boolean": [True, False]}.get(node["type"])
    if node["type"] not in ("number", "integer") and not values:
        return None
    values = node.get("enum", values)
    return one_of(escape(each) for value in values for each in _spellings(value, literals)) if values else None


def number(lark: Lark, node: Schema, strict: bool) -> str:
    """Returns the grammar of a number or an integer that is not from a list."""
    unlimited = regex(_INTEGER if node["type"] == "integer" else _NUMBER)
    limits = limits_of(node)
    if not limits:
        return unlimited
    limited = lark.json({"type": node["type"], **limits}, strict, fallback=unlimited)
    # Within bounds llguidance allows no exponent, which would turn 1e-05 into 1.
    return f"({limited} | {regex(_TINY_NUMBER)})" if node["type"] == "number" and _allows_tiny(limits) else limited


def string(lark: Lark, node: Schema, literals: Literals, strict: bool) -> str:
    """Returns the grammar of a string with its quotes."""
    if "enum" in node:
        return lark.pattern(one_of(quoted_pattern(each, literals) for each in node["enum"]))
    limits = limits_of(node)
    if not strict and limits.get("format") == "uri":  # llguidance's would refuse `\/`, and any letter beyond ASCII
        del limits["format"]
    if limits.keys() <= _LENGTHS:
        options = [lark.rule(regex(string_pattern(literals, limits)), fallback=regex(string_pattern(literals)))]
    else:
        unlimited = regex(string_pattern(Literals()))
        options = [lark.json({"type": "string", **limits}, strict, fallback=unlimited)]
        if literals.is_python and not strict:
            plain = bare_string(lark, limits, regex("'"), strict, forbidden=regex(r"['\\]"))
            options.append(f"{literal(chr(39))} {plain}")
    if literals.quote:
        marked = f"{literal(literals.quote)} {bare_string(lark, limits, literal(literals.quote), strict)}"
        options = [marked] if literals.has_only_marker else [*options, marked]
    return lark.rule(" | ".join(options))


def string_pattern(literals: Literals, limits: Schema | None = None) -> str:
    """Returns the pattern of any string in quotes that the format has, with a length within the limits."""
    count = _count(limits) if limits else "*"
    if not literals.is_python:
        return f'"{_JSON_CHARACTER}{count}"'
    escapes = _PYTHON_ESCAPE if limits else f"{_PYTHON_ESCAPE}|{_UNKNOWN_ESCAPE}"
    options = []
    for quote in "\"'":
        character = rf"(?:[^{quote}\\]|{escapes})"
        options.append(f"{quote}{character}{count}{quote}")
        if not limits:
            options.append(f"{quote * 3}(?:{quote}{{0,2}}{character})*{quote * 3}")
    return one_of(options)


def quoted_pattern(text: str, literals: Literals) -> str:
    """Returns the pattern of this string in any of the format's quotes."""
    quotes = "" if literals.has_only_marker else "\"'" if literals.is_python else '"'
    options = [quote + "".join(_character(each, quote, literals) for each in text) + quote for quote in quotes]
    return one_of([*options, escape(literals.quote + text + literals.quote)] if literals.quote else options)


def bare_string(
    lark: Lark, node: Schema, end: str, strict: bool, padding: tuple[str, str] = ("", ""), forbidden: str = ""
) -> str:
    """Returns the rule for a string as it is, together with its end.

    `end` and `forbidden`, which the string can't contain, are terminals that refer to no names.
    """
    if strict:
        refuse_keywords(limits_of(node).keys() - {"pattern", *_LENGTHS})
    before, after = map(literal, padding)
    if "enum" in node:
        return lark.up_to(f"({before})? ({' | '.join(map(literal, node['enum']))}) ({after})? {end}")
    unlimited = f"{without(forbidden) if forbidden else ANY_TEXT} {end}"
    limits = list(_string_limits(node, strict))
    if not limits:
        return lark.up_to(unlimited)
    # Here the padding must be there, or the parser might take some of the string for it.
    body = " & ".join([*limits, without(forbidden or end)])
    return lark.up_to(f"{before} ({body}) {after} {end}", fallback="" if strict else unlimited)


def refuse_keywords(keywords: Collection[str]) -> None:
    """Raises ArgumentError if there are any, for a strict tool whose format can't enforce them."""
    if keywords:
        raise ArgumentError(
            f"This model writes arguments without JSON, so {min(keywords)!r} can't be enforced. Remove it from the "
            "tool's schema, or turn off `strict`."
        )


def _string_limits(node: Schema, strict: bool) -> Iterator[str]:
    pattern = node.get("pattern")
    if isinstance(pattern, str) and (strict or not _INNER_ANCHOR.search(pattern)):
        # A schema's pattern may match anywhere in the string, and a terminal must match all of it.
        before = "" if pattern.startswith("^") else "(?s:.*)"
        body = pattern.removeprefix("^")
        is_anchored = body.endswith("$") and not body.endswith(r"\$")
        yield regex(f"{before}(?:{body[:-1]})" if is_anchored else f"{before}(?:{body})(?s:.*)")
    if _LENGTHS & node.keys():
        yield regex(f"(?s:.{_count(node)})")


def _count(limits: Schema) -> str:
    return f"{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}"


def _character(character: str, quote: str, literals: Literals) -> str:
    """Returns the pattern of one character in a string, as it is or escaped."""
    if re.fullmatch(r"[A-Za-z0-9_ -]", character):  # nobody escapes these, and keys would grow fivefold
        return character
    units = re.findall("....", character.encode("utf-16-be").hex())
    options = ["".join(rf"\\u(?i:{each})" for each in units)]
    if character not in (quote, "\\") and (character >= " " or literals.is_python):
        options.append(escape(character))
    if character in _SHORT_ESCAPES and (character != "'" or literals.is_python):
        options.append(escape("\\" + _SHORT_ESCAPES[character]))
    if literals.is_python and not character.isprintable():
        options.append(escape(repr(character)[1:-1]))
    return one_of(options)


def _spellings(value: object, literals: Literals) -> Iterator[str]:
    yield json.dumps(value)
    if literals.is_python:
        yield repr(value)
    if isinstance(value, float) and value.is_integer():
        yield str(int(value))


def _allows_tiny(limits: Schema) -> bool:
    """Returns whether the limits allow every positive number below _TINY."""
    lows = [limits.get(key, 0) for key in ("minimum", "exclusiveMinimum")]
    highs = [limits.get(key, _TINY) for key in ("maximum", "exclusiveMaximum")]
    return "multipleOf" not in limits and max(lows) <= 0 and min(highs) >= _TINY
