"""Parses arguments that are written as keys and values, and gives them as a JSON object."""

import contextlib

from llmrun.chat.schema_alternatives import typed_alternatives
from llmrun.chat.schema_queries import item_of, may_be, members_of
from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls.formats.call_format import FREE_KEY, BareStrings, Literals, Pairs
from llmrun.chat.tool_calls.value_parser import Emit, Parsing, Scanner, ValueParser, as_json, parsed
from llmrun.text.patterns import NEVER, any_text_of, escape, one_of, optional

_MAX_LEVELS = 100  # of nested pairs, each of which takes a few of Python's frames


class PairsParser:
    """Reads one call's pairs from a scanner. Where the format doesn't tell a value's type, the schema `root` does."""

    def __init__(self, scanner: Scanner, emit: Emit, pairs: Pairs, literals: Literals, root: Schema) -> None:
        self._scanner = scanner
        self._emit = emit
        self._pairs = pairs
        self._literals = literals
        self._root = root
        self._values = ValueParser(scanner, emit, literals)
        self._start_of_item = self._start_of_pair(pairs.next, escape(pairs.item_key))

    def members(self, node: object, level: int = 0) -> Parsing[None]:
        """Reads pairs for as long as there are any, and emits them as an object's members, without its braces."""
        listed, others = self._member_schemas(node)
        keys = one_of((any_text_of(listed), FREE_KEY))
        before_key = self._pairs.first
        comma = ""
        while match := (yield from self._scanner.accept(self._start_of_pair(before_key, keys))):
            self._emit(f"{comma}{as_json(match['key'])}: ")
            schema = {"anyOf": listed.get(match["key"], others)}
            yield from self._value(schema, may_be_bare=match["bare"] is not None, level=level)
            before_key = self._pairs.next
            comma = ", "

    def _member_schemas(self, node: object) -> tuple[dict[str, list[object]], list[object]]:
        """Returns the schemas that the node's objects give to each key that they list, and those for other keys."""
        listed: dict[str, list[object]] = {}
        others = []
        for each in self._alternatives(node, "object"):
            required, optional, other = members_of(each)
            for key, value in (required | optional).items():
                listed.setdefault(key, []).append(value)
            if other is not None:
                others.append(other)
        return listed, others

    def _alternatives(self, node: object, kind: str) -> list[Schema]:
        return [each for each in typed_alternatives(self._root, node) if each["type"] == kind]

    def _start_of_pair(self, before_key: str, keys: str) -> str:
        """Returns the pattern of all before a value. Its group `bare` matches if a string without quotes may follow."""
        strings = self._pairs.bare_strings
        assign_bare = strings.assign if strings else NEVER
        return f"{before_key}(?P<key>{keys})(?:(?P<bare>{assign_bare})|{self._pairs.assign})"

    def _value(self, node: object, may_be_bare: bool, level: int) -> Parsing[None]:
        """Reads a pair's value and its closing text."""
        pairs = self._pairs
        strings = pairs.bare_strings
        types = {each["type"] for each in typed_alternatives(self._root, node)}
        if pairs.item_key and level < _MAX_LEVELS and (yield from self._scanner.peek(pairs.first + FREE_KEY)):
            yield from self._nested(node, level + 1)
        elif strings and may_be_bare and ("string" in types or pairs.item_key):
            yield from self._bare(strings, node, is_string=types == {"string"} or pairs.marks_strings)
            return
        else:
            yield from self._values.value()
        yield from self._scanner.expect(pairs.close)

    def _nested(self, node: object, level: int) -> Parsing[None]:
        """Reads an object or an array that is written as pairs itself."""
        arrays = self._alternatives(node, "array")
        if not (arrays and (yield from self._scanner.peek(self._start_of_item))):
            self._emit("{")
            yield from self.members(node, level)
            self._emit("}")
        elif self._alternatives(node, "object"):
            yield from self._array_or_object(node, arrays, level)
        else:
            self._emit("[")
            yield from self._items(arrays, level)
            self._emit("]")

    def _items(self, arrays: list[Schema], level: int) -> Parsing[None]:
        """Reads the items of an array that has one of these schemas."""
        index = 0
        while (yield from self._scanner.accept(self._start_of_item)):
            self._emit(", " if index else "")
            yield from self._item(arrays, index, level)
            index += 1

    def _item(self, arrays: list[Schema], index: int, level: int) -> Parsing[None]:
        yield from self._value({"anyOf": [item_of(each, index) for each in arrays]}, may_be_bare=True, level=level)

    def _array_or_object(self, node: object, arrays: list[Schema], level: int) -> Parsing[None]:
        """Holds items back until they end, since another key after them shows that theirs was an object's key."""
        pairs = self._pairs
        parts: list[str] = []
        holder = PairsParser(self._scanner, parts.append, pairs, self._literals, self._root)
        items: list[str] = []
        while (yield from self._scanner.accept(self._start_of_item)):
            yield from holder._item(arrays, len(items), level)
            items.append("".join(parts))
            parts.clear()
        if (yield from self._scanner.peek(pairs.next + FREE_KEY)):
            self._emit(f"{{{as_json(pairs.item_key)}: {items[-1]}, ")
            yield from self.members(node, level)
            self._emit("}")
        else:
            self._emit(f"[{', '.join(items)}]")

    def _bare(self, strings: BareStrings, node: object, is_string: bool) -> Parsing[None]:
        """Reads a value without quotes, and its closing text. It streams only if it `is_string` for certain."""
        if strings.wrapper and (yield from self._scanner.accept(escape(strings.wrapper[0]))):
            yield from self._values.bare_string(escape(strings.wrapper[1]) + strings.end)
            return
        before, after = (optional(escape(each)) for each in strings.padding)
        yield from self._scanner.accept(before)
        if is_string:
            yield from self._values.bare_string(after + strings.end)
            return
        parts: list[str] = []
        yield from self._scanner.up_to(after + strings.end, parts.append)
        self._emit(self._typed("".join(parts), node))

    def _typed(self, text: str, node: object) -> str:
        """Returns a text as a JSON string, unless it spells another value that the node allows."""
        if self._pairs.item_key and not text.strip():  # where values nest, all that is empty looks the same
            empty: object
            for empty in (text, [], {}, None):
                if may_be(self._root, node, empty):
                    return as_json(empty)
        with contextlib.suppress(ValueError, RecursionError):
            value = parsed(text, self._literals)
            may_be_string = may_be(self._root, node, text)
            if not isinstance(value, str) and (not may_be_string or may_be(self._root, node, value)):
                return as_json(value)
        return as_json(text)
