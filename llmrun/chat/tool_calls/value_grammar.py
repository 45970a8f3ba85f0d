"""Builds the grammar of a tool's values from its JSON Schema, with the keys of every object in any order.

llguidance's own JSON fixes the order of keys. A model that wrote a later key first would then lose the earlier ones.
"""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmrun.chat.lark import NOTHING, Lark, literal, regex, without
from llmrun.chat.schema_alternatives import typed_alternatives
from llmrun.chat.schema_queries import MAX_COUNTED_KEYS, items_of, members_of, unenforced_keywords
from llmrun.chat.schema_rewriting import part_of
from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls import scalar_grammar
from llmrun.chat.tool_calls.formats.call_format import Literals
from llmrun.text.patterns import escape, one_of

_MAX_CONTAINERS = 2000  # in one tool. References can make a small schema endless.
_BARE_KEY = r"""[^\s:,{}\[\]"'<][^:,{}\n]{0,127}"""


class Members(NamedTuple):
    """Holds the grammars of an object's members, each a key with its value."""

    required: Sequence[str]
    optional: Sequence[str]
    other: str | None  # of any member that the schema doesn't list, if there may be such


class ValueGrammar:
    """Adds the rules for one tool's values to a grammar. `root` is the tool's schema.

    Rules for objects and arrays are named at once and defined by `finish`, so that a schema may refer to itself.
    """

    def __init__(self, lark: Lark, literals: Literals, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._literals = literals
        self._root = root
        self._strict = strict
        self.space = lark.pattern(literals.space)
        self._containers: dict[str, str] = {}  # the names of their rules, by their schemas
        self._undefined: list[tuple[str, Callable[[], str]]] = []

    def value(self, node: object) -> str:
        """Returns the rule for any value that the node allows, with white space before it."""
        return self._lark.rule(f"{self.space} ({' | '.join(map(self.typed, self.alternatives(node)))})")

    def alternatives(self, node: object) -> list[Schema]:
        """Splits a node into schemas of one type each. In a schema that has grown too large, they allow any value."""
        is_too_large = len(self._containers) > _MAX_CONTAINERS and not self._strict
        return typed_alternatives(self._root, {} if is_too_large else node)

    def typed(self, node: Schema) -> str:
        """Returns the grammar of a value of one type."""
        if self._strict and (unenforced_keywords(node) or len(self._containers) > _MAX_CONTAINERS):
            return self._lark.json(part_of(self._root, node), strict=True)  # which enforces them, or says why not
        if word := scalar_grammar.word_pattern(node, self._literals):
            return self._lark.pattern(word)
        if node["type"] == "string":
            return scalar_grammar.string(self._lark, node, self._literals, self._strict)
        if node["type"] in ("object", "array"):
            return self.container(node, self._object if node["type"] == "object" else self._array)
        return scalar_grammar.number(self._lark, node, self._strict)

    def container(self, node: Schema, build: Callable[[Schema], str]) -> str:
        """Returns the name of the rule for an object or an array, whose body `finish` will ask `build` for."""
        key = json.dumps(node)
        if key not in self._containers:
            self._containers[key] = self._lark.new_name()
            self._undefined.append((self._containers[key], lambda: build(node)))
        return self._containers[key]

    def finish(self) -> None:
        """Defines the rules that have been named."""
        for name, build in self._undefined:  # which grows meanwhile
            self._lark.define(name, build())
        self._undefined.clear()

    def _object(self, node: Schema) -> str:
        lark = self._lark
        required, optional, other = members_of(node)
        keys = {key: self._key_pattern(key) for key in (*required, *optional)}
        colon = lark.terminal(f'{self.space} ":"')

        def member(key: str, value: object) -> str:
            return f"{lark.terminal(f'{self.space} {key} {colon}')} {self.value(value)}"

        members = Members(
            [member(regex(keys[key]), value) for key, value in required.items()],
            [member(regex(keys[key]), value) for key, value in optional.items()],
            None if other is None else member(self._other_key(list(keys.values())), other),
        )
        return f'"{{" {in_any_order(lark, members, NOTHING, self._sign(","))} {self._sign("}")}'

    def _array(self, node: Schema) -> str:
        return f'"[" {in_order(self._lark, node, self.value, NOTHING, self._sign(","))} {self._sign("]")}'

    def _sign(self, sign: str) -> str:
        return self._lark.terminal(f"{self.space} {literal(sign)}")

    def _key_pattern(self, key: str) -> str:
        if self._literals.has_only_marker and key:
            return escape(key)
        quoted = scalar_grammar.quoted_pattern(key, self._literals)
        return one_of((quoted, escape(key))) if self._literals.quote and key else quoted

    def _other_key(self, listed: Sequence[str]) -> str:
        """Returns a terminal for any key but the listed ones."""
        key = regex(scalar_grammar.string_pattern(self._literals))
        if self._literals.quote:
            quote = literal(self._literals.quote)
            key = f"({key} | {regex(_BARE_KEY)} | {quote} {without(quote)} {quote})"
        return f"({key} & ~({regex(one_of(listed))} {self.space}))" if listed else key


def in_any_order(lark: Lark, members: Members, first: str, next: str) -> str:
    """Returns the grammar of an object's members. The listed ones come once at most, and the required ones always."""
    listed = [*members.required, *members.optional]  # the required ones have the lowest bits
    if not listed:
        return f"({first} {members.other} ({next} {members.other})*)?" if members.other else NOTHING
    start = lark.new_name()
    member = lark.new_name()
    rest = lark.new_name()
    required_bits = min(len(members.required), MAX_COUNTED_KEYS)
    options = [
        f"{each} {rest}::" + (f"set_bit({bit}) %if bit_clear({bit})" if bit < MAX_COUNTED_KEYS else "_")
        for bit, each in enumerate(listed)
    ]
    if members.other:
        options.append(f"{members.other} {rest}::_")
    lark.define(f"{member}::_", "\n    | ".join(options))
    end = f"{NOTHING} %if is_ones([0:{required_bits}])" if required_bits else NOTHING
    # A separator that no member can follow would be a dead end.
    is_bounded = not members.other and len(listed) <= MAX_COUNTED_KEYS
    more = f"{next} {member}::_" + (f" %if bit_count_lt([0:{len(listed)}], {len(listed)})" if is_bounded else "")
    lark.define(f"{rest}::_", f"{end}\n    | {more}")
    lark.define(start, f"{first} {member}::0" if required_bits else f"{NOTHING} | {first} {member}::0")
    return start


def in_order(lark: Lark, array: Schema, item: Callable[[object], str], first: str, next: str) -> str:
    """Returns the grammar of an array's items. `item` gives the grammar of one from its schema."""
    leading, other, least, most = items_of(array)
    if not leading and most != 0:
        leading = [other]
    body = NOTHING
    if most is None or most > len(leading):
        repeats = f"{{{max(0, least - len(leading))},{'' if most is None else most - len(leading)}}}"
        body = f"({next} {item(other)}){repeats}"
    for index in reversed(range(len(leading))):
        rest = lark.rule(f"{next if index else first} {item(leading[index])} {body}")  # parentheses can't nest far
        body = rest if index < least else f"{rest}?"
    return body
