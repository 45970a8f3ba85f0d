"""Builds the grammar of a tool's arguments where they are written as keys and values instead of as one object."""

from collections.abc import Iterator, Sequence

from llmrun.chat.lark import Lark, literal, regex
from llmrun.chat.schema_queries import members_of, unenforced_keywords
from llmrun.chat.schemas import Schema
from llmrun.chat.tool_calls import scalar_grammar
from llmrun.chat.tool_calls.formats.call_format import FREE_KEY, BareStrings, Literals, Pairs
from llmrun.chat.tool_calls.value_grammar import Members, ValueGrammar, in_any_order, in_order
from llmrun.text.patterns import SPACE, any_text_of, one_of


class PairsGrammar:
    """Adds the rules for one tool's arguments to a grammar. `root` is the tool's schema."""

    def __init__(self, lark: Lark, pairs: Pairs, literals: Literals, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._pairs = pairs
        self._literals = literals
        self._strict = strict
        self._values = ValueGrammar(lark, literals, root, strict)
        self._first = lark.pattern(pairs.first)
        self._next = lark.pattern(pairs.next)

    def arguments(self, objects: Sequence[Schema]) -> str:
        """Returns the rule for any of these objects. Raises ArgumentError if a strict schema can't be enforced."""
        body = " | ".join(map(self._container, objects))
        self._values.finish()
        return self._lark.rule(body)

    def _container(self, node: Schema) -> str:
        """Returns the grammar of an object as pairs, or of an array where the format nests them."""
        self._check_enforced(node)
        if node["type"] == "array":
            key = literal(self._pairs.item_key)
            return in_order(self._lark, node, lambda each: self._pair(key, each), self._first, self._next)
        required, optional, other = members_of(node)
        other_key = regex(FREE_KEY)
        if required or optional:
            other_key = f"({other_key} & ~{regex(any_text_of((*required, *optional)))})"
        members = Members(
            [self._pair(literal(key), value) for key, value in required.items()],
            [self._pair(literal(key), value) for key, value in optional.items()],
            None if other is None else self._pair(other_key, other),
        )
        return in_any_order(self._lark, members, self._first, self._next)

    def _pair(self, key: str, node: object) -> str:
        """Returns the rule for a pair. `key` is a terminal."""
        lark = self._lark
        pairs = self._pairs
        strings = pairs.bare_strings

        def after(assign: str, values: list[str]) -> list[str]:
            return [f"{lark.terminal(f'{key} {lark.pattern(assign)}')} ({' | '.join(values)})"] if values else []

        if not strings:
            return lark.rule(*after(pairs.assign, [f"{self._values.value(node)} {lark.pattern(pairs.close)}"]))
        types = self._values.alternatives(node)
        texts = [text for each in types if each["type"] == "string" for text in self._bare_strings(strings, each)]
        # Where the format marks which values are strings, one may also be in quotes like any other value.
        others = [self._other_value(each) for each in types if each["type"] != "string" or pairs.marks_strings]
        return lark.rule(" | ".join(after(strings.assign, texts) + after(pairs.assign, others)))

    def _bare_strings(self, strings: BareStrings, node: Schema) -> Iterator[str]:
        """Yields the grammars of a string together with the text that ends it."""
        lark = self._lark
        self._check_enforced(node)
        end = regex(strings.end)
        forbidden = regex(one_of((self._pairs.first, strings.end))) if self._pairs.item_key else ""
        if strings.wrapper:
            start, stop = map(literal, strings.wrapper)
            forbidden = f"({start} | {end})"
            wrapped = scalar_grammar.bare_string(lark, node, f"({stop} {end})", self._strict)
            yield f"{lark.up_to(start)} {wrapped}"
        yield scalar_grammar.bare_string(lark, node, end, self._strict, strings.padding, forbidden)

    def _other_value(self, node: Schema) -> str:
        """Returns the grammar of a value of one type that is not a bare string, together with the text that ends it."""
        lark = self._lark
        pairs = self._pairs
        if word := scalar_grammar.word_pattern(node, self._literals):
            self._check_enforced(node)
            is_optional = pairs.item_key and node["type"] == "null"
            # As one lexeme, since a string that starts like it would otherwise hide it.
            return lark.up_to(regex(f"(?:{SPACE}{word}){'?' if is_optional else ''}{pairs.close}"))
        if pairs.item_key and node["type"] in ("object", "array"):
            return f"{self._values.container(node, self._container)} {lark.pattern(pairs.close)}"
        return f"{self._values.space} {self._values.typed(node)} {lark.pattern(pairs.close)}"

    def _check_enforced(self, node: Schema) -> None:
        """Raises ArgumentError if the tool is strict, and the node has a keyword that only JSON could enforce."""
        if self._strict:
            scalar_grammar.refuse_keywords(unenforced_keywords(node))
