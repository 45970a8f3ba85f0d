"""The grammar of one tool's arguments, where they are written as keys and bare values instead of JSON."""

import re

from llmrun.chat.lark import ANY_TEXT, Lark, regex, spelt, whole
from llmrun.chat.schemas import Schema, alternatives, part_of, properties_of
from llmrun.chat.tool_calls.call_format import FREE_KEY, Pairs
from llmrun.errors import ArgumentError

_BITS = 64  # of a rule's parameter, which notes the keys so far
_INNER_ANCHOR = re.compile(r"[(|:]\^|[^\\]\$[)|]")
_NESTED_LEVELS = 4  # below which values are JSON
_REMARKS = frozenset(("type", "title", "description", "default", "examples", "$defs", "definitions"))
_OF_OBJECTS = _REMARKS | {"properties", "required", "additionalProperties"}
_OF_ARRAYS = _REMARKS | {"items", "minItems", "maxItems"}
_OF_STRINGS = _REMARKS | {"enum", "pattern", "minLength", "maxLength"}


class PairsGrammar:
    def __init__(self, lark: Lark, pairs: Pairs, root: Schema, strict: bool) -> None:
        self._lark, self._pairs, self._root, self._strict = lark, pairs, root, strict

    def arguments(self) -> str:
        options = alternatives(self._root, self._root)
        for each in options:
            self._check(each, _OF_OBJECTS)
        return self._lark.rule(" | ".join(self._object(each, self._pairs.first, _NESTED_LEVELS) for each in options))

    def _object(self, node: Schema, first: str, levels: int) -> str:
        """The keys come in any order, each once, and the required ones all."""
        properties, others = properties_of(node), node.get("additionalProperties")
        required = list(dict.fromkeys(map(str, node["required"]))) if isinstance(node.get("required"), list) else []
        entries = [
            self._lark.rule(f"{whole(key)} {self._assignment(properties.get(key), levels)}")
            for key in dict.fromkeys((*required, *properties))
        ]
        free = self._lark.rule(f"/{FREE_KEY}/ {self._assignment(others, levels)}") if others and not entries else None
        rest, needed = self._lark.new_name(), min(len(required), _BITS)

        def choices(before: str) -> str:
            options = [f'"" %if is_ones([0:{needed}])' if needed else '""']
            for bit, entry in enumerate([*entries, *filter(None, [free])]):
                after = f"set_bit({bit}) %if bit_clear({bit})" if bit < min(len(entries), _BITS) else "_"
                options.append(f"{spelt(before)} {entry} {rest}::{after}")
            return "\n    | ".join(options)

        if not (entries or free):
            return '""'
        if not entries:
            return f"({spelt(first)} {free} ({spelt(self._pairs.next)} {free})*)?"
        self._lark.define(f"{rest}::_", choices(self._pairs.next))
        self._lark.define(f"{(start := self._lark.new_name())}::_", choices(first))
        return f"{start}::0"

    def _assignment(self, node: object, levels: int) -> str:
        pairs, options = self._pairs, []
        if pairs.quote:
            return f"{spelt(pairs.assign)} {self._quoted_value(node, levels)} {spelt(pairs.close)}"
        for each in alternatives(self._root, node):
            if each.get("type") in ("string", None):
                rest = pairs.padding[1]
                options.append(f"{spelt(pairs.assign_text)} {self._text(each)} {spelt(rest)}")
            if each.get("type") != "string":
                options.append(f"{spelt(pairs.assign)} {self._json(each)} {spelt(pairs.close)}")
        return self._lark.rule(" | ".join(options))

    def _quoted_value(self, node: object, levels: int) -> str:
        options = []
        for each in alternatives(self._root, node):
            kind, least, most = each.get("type"), each.get("minItems", 0), each.get("maxItems")
            if kind in ("string", None):
                options.append(f"{spelt(self._pairs.quote)} {self._text(each)}")
            if levels and kind == "object" and each.keys() <= _OF_OBJECTS:
                inside = self._object({"additionalProperties": True} | each, "", levels - 1)
                options.append(f'"{{" {inside} "}}"')
            elif levels and kind == "array" and each.keys() <= _OF_ARRAYS and _are_counts(least, most):
                item = self._quoted_value(each.get("items"), levels - 1)
                more = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
                options.append(f'"[" ({item} ("," {item}){more}){"" if least else "?"} "]"')
            elif kind != "string":
                options.append(self._json(each))
        return self._lark.rule(" | ".join(options))

    def _text(self, node: Schema) -> str:
        """With its end."""
        self._check(node, _OF_STRINGS)
        end, limits = self._pairs.text_end, []
        space = "" if self._pairs.quote else self._pairs.padding[0]
        if "enum" in node:
            return self._lark.rule(" | ".join(spelt(f"{each}{space}{end}") for each in node["enum"]))
        if isinstance(pattern := node.get("pattern"), str) and (self._strict or not _INNER_ANCHOR.search(pattern)):
            start, stop = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
            limits.append(regex(f"{start}(?:{pattern.removeprefix('^').removesuffix('$')}){stop}"))
        if "minLength" in node or "maxLength" in node:
            limits.append(regex(f"(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})"))
        if not limits:
            return self._lark.up_to(f"{ANY_TEXT} {whole(end)}")
        body = " & ".join([*limits, f"~({ANY_TEXT} {whole(end)} {ANY_TEXT})"])
        return self._lark.up_to(f"({body}) {whole(space + end)}")

    def _json(self, node: Schema) -> str:
        return self._lark.json(part_of(self._root, node), self._strict)

    def _check(self, node: Schema, known: frozenset[str]) -> None:
        if self._strict and (others := node.keys() - known):
            raise ArgumentError(
                f"This model writes arguments without JSON, so {min(others)!r} can't be enforced. Remove it from the "
                "tool's schema, or turn off `strict`."
            )


def _are_counts(least: object, most: object) -> bool:
    return isinstance(least, int) and (most is None or (isinstance(most, int) and most > max(1, least)))
