"""Answers what a node of a JSON Schema allows. As in `schema_alternatives`, what makes no sense restricts nothing."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from llmrun.chat.schema_alternatives import properties_of, type_of, typed_alternatives
from llmrun.chat.schemas import Schema

MAX_COUNTED_KEYS = 64  # a rule of llguidance has so many bits, to note which of an object's keys have come

_MAX_COUNT = 2**31 - 1  # of repeats in llguidance
_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_NUMBER_LIMITS = (*_BOUNDS, "multipleOf")
# What `typed_alternatives` leaves in a node, and the other functions here take no account of.
_UNENFORCED = ("$ref", "allOf", "anyOf", "oneOf", "not", "if")
_UNENFORCED_BY_TYPE = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}

_CHECKED_LEVELS = 4  # of a value, in `may_be`


class ObjectShape(NamedTuple):
    """Holds the schemas of an object's members."""

    required: Schema
    optional: Schema
    other: object  # of the members that aren't listed, or None if there can be none


class ArrayShape(NamedTuple):
    """Holds the schemas of an array's items, and how many there are."""

    leading: list[object]  # of the first items, one each
    other: object
    least: int
    most: int | None


def may_be(root: Schema, node: object, value: object, depth: int = _CHECKED_LEVELS) -> bool:
    """Returns whether the node allows the value, going by types, enums, bounds, and the keys of objects."""
    return not depth or any(_fits(root, each, value, depth) for each in typed_alternatives(root, node))


def members_of(node: Schema) -> ObjectShape:
    """Returns what an object may hold. The patterns of keys are taken to allow any key."""
    listed = properties_of(node)
    patterns = node.get("patternProperties")
    others = [*(patterns.values() if isinstance(patterns, dict) else ()), node.get("additionalProperties", {})]
    others = [each for each in others if each is not False]
    other = {"anyOf": others} if others else None
    required = {key: listed.get(key, other) for key in _required_of(node)}
    optional = {key: each for key, each in listed.items() if key not in required and each is not False}
    return ObjectShape(required, optional, other)


def items_of(node: Schema) -> ArrayShape:
    """Returns what an array may hold."""
    leading = node.get("prefixItems")
    other = node.get("items")
    if isinstance(other, list):  # as older drafts write a tuple
        leading = other
        other = node.get("additionalItems")
    leading = leading if isinstance(leading, list) else []
    least, most = _counts(node, "minItems", "maxItems")
    if other is False:
        most = len(leading) if most is None else min(most, len(leading))
    return ArrayShape(leading[:most], other, least if most is None else min(least, most), most)


def item_of(node: Schema, index: int) -> object:
    """Returns the schema of an array's item."""
    leading, other, _, _ = items_of(node)
    return leading[index] if index < len(leading) else other


def limits_of(node: Schema) -> Schema:
    """Returns the keywords that restrict a string or a number, whichever the node is."""
    if node.get("type", "string") != "string":
        return {key: node[key] for key in _NUMBER_LIMITS if type(node.get(key)) in (int, float)}
    least, most = _counts(node, "minLength", "maxLength")
    limits: Schema = {key: node[key] for key in ("pattern", "format") if isinstance(node.get(key), str)}
    if least:
        limits["minLength"] = least
    if most is not None:
        limits["maxLength"] = most
    return limits


def unenforced_keywords(node: Schema) -> set[str]:
    """Returns the keywords by which a node of one type is stricter than a grammar with keys in any order."""
    keywords = node.keys() & (*_UNENFORCED, *_UNENFORCED_BY_TYPE.get(node["type"], ()))
    if node["type"] == "object" and len(_required_of(node)) > MAX_COUNTED_KEYS:
        keywords.add("required")
    return keywords


def keys_in(node: object) -> Iterator[str]:
    """Yields the names of all the properties that are listed anywhere in the node."""
    if isinstance(node, dict):
        yield from properties_of(node)
        yield from keys_in(list(node.values()))
    elif isinstance(node, list):
        for child in node:
            yield from keys_in(child)


def _fits(root: Schema, node: Schema, value: Any, depth: int) -> bool:
    """Does what `may_be` does, for a node of one type."""
    is_right_type = type(value) is int if node["type"] == "integer" else node["type"] == type_of(value)
    if not is_right_type or value not in node.get("enum", [value]):
        return False
    if isinstance(value, list):
        return all(may_be(root, item_of(node, index), item, depth - 1) for index, item in enumerate(value))
    if isinstance(value, dict):
        required, optional, other = members_of(node)
        schemas = {key: required.get(key, optional.get(key, other)) for key in value}
        if None in schemas.values() or not required.keys() <= value.keys():
            return False
        return all(may_be(root, schemas[key], each, depth - 1) for key, each in value.items())
    limits = limits_of(node) if type_of(value) == "number" else {}
    return all(is_within(value, limits[key]) for key, is_within in _BOUNDS.items() if key in limits)


def _required_of(node: Schema) -> list[str]:
    required = node.get("required")
    return list(map(str, required)) if isinstance(required, list) else []


def _counts(node: Schema, least_key: str, most_key: str) -> tuple[int, int | None]:
    """Returns the least and the most of something. If they contradict each other, there is no limit."""
    least = _count(node.get(least_key)) or 0
    most = _count(node.get(most_key))
    return (least, most) if most is None or least <= most else (0, None)


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= _MAX_COUNT else None
