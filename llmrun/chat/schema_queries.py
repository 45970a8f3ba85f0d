"""Answers what a node of a JSON Schema allows. As in `schema_alternatives`, what makes no sense restricts nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from llmrun.chat.schema_alternatives import properties_of, type_of, typed_alternatives
from llmrun.chat.schemas import Schema

_NUMBER_LIMITS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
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
    """Returns whether the node allows the value, going by types and enums alone."""
    for each in typed_alternatives(root, node):
        if each["type"].replace("integer", "number") == type_of(value) and value in each.get("enum", [value]):
            items = value if depth and isinstance(value, list) else ()
            if all(may_be(root, item_of(each, index), item, depth - 1) for index, item in enumerate(items)):
                return True
    return False


def members_of(node: Schema) -> ObjectShape:
    """Returns what an object may hold. The patterns of keys are taken to allow any key."""
    listed = properties_of(node)
    patterns = node.get("patternProperties")
    others = [*(patterns.values() if isinstance(patterns, dict) else ()), node.get("additionalProperties", {})]
    others = [each for each in others if each is not False]
    other = {"anyOf": others} if others else None
    required = {key: listed.get(key, other) for key in _required_of(node)}
    return ObjectShape(required, {k: v for k, v in listed.items() if k not in required and v is not False}, other)


def items_of(node: Schema) -> ArrayShape:
    """Returns what an array may hold."""
    leading, other = node.get("prefixItems"), node.get("items")
    if isinstance(other, list):  # as older drafts write a tuple
        leading, other = other, node.get("additionalItems")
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
    return limits | ({"minLength": least} if least else {}) | ({} if most is None else {"maxLength": most})


def unenforced_keywords(node: Schema) -> set[str]:
    """Returns the keywords by which a node of one type is stricter than the other functions here say."""
    return node.keys() & (*_UNENFORCED, *_UNENFORCED_BY_TYPE.get(node["type"], ()))


def keys_in(node: object) -> Iterator[str]:
    """Yields the names of all the properties that are listed anywhere in the node."""
    if isinstance(node, dict):
        yield from properties_of(node)
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from keys_in(child)


def _required_of(node: Schema) -> list[str]:
    required = node.get("required")
    return list(map(str, required)) if isinstance(required, list) else []


def _counts(node: Schema, least_key: str, most_key: str) -> tuple[int, int | None]:
    least, most = (
        each if type(each) is int and 0 <= each < 2**31 else None for each in map(node.get, (least_key, most_key))
    )
    return (least or 0, most) if most is None or (least or 0) <= most else (0, None)
