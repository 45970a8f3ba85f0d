"""Builds the grammar of a tool's arguments where they are written as keys and bare values instead of JSON."""

import re

from llmrun.chat.lark import ANY_TEXT, Lark, literal, per_character, regex
from llmrun.chat.schema_queries import alternatives, properties_of
from llmrun.chat.schema_rewriting import part_of
from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls.call_format import FREE_KEY, Pairs
from llmrun.errors import ArgumentError

_PARAMETER_BITS = 64  # of a parametric rule in llguidance, which has a bit set for each key so far
_INNER_ANCHOR = re.compile(r"[(|:]\^|[^\\]\$[)|]")  # a terminal can't have one
_NESTED_LEVELS = 4  # below which values are JSON
# The keywords that this grammar enforces, or that restrict nothing.
_ANNOTATIONS = frozenset(("type", "title", "description", "default", "examples", "$defs", "definitions"))
_OBJECT_KEYWORDS = _ANNOTATIONS | {"properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = _ANNOTATIONS | {"items", "minItems", "maxItems"}
_STRING_KEYWORDS = _ANNOTATIONS | {"enum", "pattern", "minLength", "maxLength"}


class PairsGrammar:
    """Adds the rules for one tool's arguments to a grammar. `root` is the tool's schema."""

    def __init__(self, lark: Lark, pairs: Pairs, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._pairs = pairs
        self._root = root
        self._strict = strict

    def arguments(self) -> str:
        """Returns the rule for all the arguments. Raises ArgumentError if a strict schema can't be enforced."""
        options = alternatives(self._root, self._root)
        for each in options:
            self._check_enforceable(each, _OBJECT_KEYWORDS)
        return self._lark.rule(" | ".join(self._object(each, self._pairs.first, _NESTED_LEVELS) for each in options))

    def _object(self, node: Schema, first: str, levels: int) -> str:
        """Returns the grammar of an object's pairs. Keys come in any order and once each, the required ones always."""
        properties = properties_of(node)
        required = list(dict.fromkeys(map(str, node["required"]))) if isinstance(node.get("required"), list) else []
        entries = [  # the required ones come first, and so have the lowest bits
            self._lark.rule(f"{literal(key)} {self._assignment(properties.get(key), levels)}")
            for key in dict.fromkeys((*required, *properties))
        ]
        if not entries:
            return self._unlisted_pairs(node.get("additionalProperties"), first, levels)
        rest = self._lark.new_name()
        required_bits = min(len(required), _PARAMETER_BITS)

        def end_or_next_pair(before_key: str) -> str:
            options = [f'"" %if is_ones([0:{required_bits}])' if required_bits else '""']
            for bit, entry in enumerate(entries):
                parameter = f"set_bit({bit}) %if bit_clear({bit})" if bit < _PARAMETER_BITS else "_"
                options.append(f"{per_character(before_key)} {entry} {rest}::{parameter}")
            return "\n    | ".join(options)

        self._lark.define(f"{rest}::_", end_or_next_pair(self._pairs.next))
        start = self._lark.new_name()
        self._lark.define(f"{start}::_", end_or_next_pair(first))
        return f"{start}::0"

    def _unlisted_pairs(self, value_schema: object, first: str, levels: int) -> str:
        """Returns the grammar of an object that lists no properties: any keys, or none if there is no value schema."""
        if not value_schema:
            return '""'
        pair = self._lark.rule(f"/{FREE_KEY}/ {self._assignment(value_schema, levels)}")
        return f"({per_character(first)} {pair} ({per_character(self._pairs.next)} {pair})*)?"

    def _assignment(self, node: object, levels: int) -> str:
        """Returns the grammar of a pair after its key."""
        pairs = self._pairs
        if pairs.quote:
            return f"{per_character(pairs.assign)} {self._quoted_value(node, levels)} {per_character(pairs.close)}"
        options = []
        for each in alternatives(self._root, node):
            if each.get("type") in ("string", None):
                _, space_after = pairs.padding
                options.append(f"{per_character(pairs.assign_text)} {self._text(each)} {per_character(space_after)}")
            if each.get("type") != "string":
                options.append(f"{per_character(pairs.assign)} {self._json(each)} {per_character(pairs.close)}")
        return self._lark.rule(" | ".join(options))

    def _quoted_value(self, node: object, levels: int) -> str:
        """Returns the rule for a value in a format like Gemma's: JSON with bare keys, and a marker as the quote."""
        options = []
        for each in alternatives(self._root, node):
            kind = each.get("type")
            if kind in ("string", None):
                options.append(f"{per_character(self._pairs.quote)} {self._text(each)}")
            if levels and kind == "object" and each.keys() <= _OBJECT_KEYWORDS:
                inside = self._object({"additionalProperties": True} | each, "", levels - 1)
                options.append(f'"{{" {inside} "}}"')
            elif levels and kind == "array" and each.keys() <= _ARRAY_KEYWORDS and _has_usable_bounds(each):
                options.append(self._quoted_array(each, levels - 1))
            elif kind != "string":
                options.append(self._json(each))
        return self._lark.rule(" | ".join(options))

    def _quoted_array(self, node: Schema, levels: int) -> str:
        min_items = node.get("minItems", 0)
        max_items = node.get("maxItems")
        item = self._quoted_value(node.get("items"), levels)
        min_repeats = max(0, min_items - 1)
        max_repeats = "" if max_items is None else max_items - 1
        optional = "" if min_items else "?"
        return f'"[" ({item} ("," {item}){{{min_repeats},{max_repeats}}}){optional} "]"'

    def _text(self, node: Schema) -> str:
        """Returns the rule for a string together with the text that ends it."""
        self._check_enforceable(node, _STRING_KEYWORDS)
        end = self._pairs.text_end
        space = "" if self._pairs.quote else self._pairs.padding[0]
        if "enum" in node:
            return self._lark.rule(" | ".join(per_character(f"{each}{space}{end}") for each in node["enum"]))
        limits = []
        pattern = node.get("pattern")
        if isinstance(pattern, str) and (self._strict or not _INNER_ANCHOR.search(pattern)):
            # A schema's pattern may match anywhere in the string, and a terminal must match all of it.
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            limits.append(regex(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"))
        if "minLength" in node or "maxLength" in node:
            limits.append(regex(f"(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})"))
        if not limits:
            return self._lark.up_to(f"{ANY_TEXT} {literal(end)}")
        body = " & ".join([*limits, f"~({ANY_TEXT} {literal(end)} {ANY_TEXT})"])
        return self._lark.up_to(f"({body}) {literal(space + end)}")

    def _json(self, node: Schema) -> str:
        return self._lark.json(part_of(self._root, node), self._strict)

    def _check_enforceable(self, node: Schema, known: frozenset[str]) -> None:
        others = node.keys() - known
        if self._strict and others:
            raise ArgumentError(
                f"This model writes arguments without JSON, so {min(others)!r} can't be enforced. Remove it from the "
                "tool's schema, or turn off `strict`."
            )


def _has_usable_bounds(array: Schema) -> bool:
    """Returns whether an array's bounds can be written as a first item and a repeat of the others."""
    min_items = array.get("minItems", 0)
    max_items = array.get("maxItems")
    if not isinstance(min_items, int):
        return False
    return max_items is None or (isinstance(max_items, int) and max_items > max(1, min_items))
