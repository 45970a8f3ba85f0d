"""Splits a node of a JSON Schema into alternatives of one type each, by following its references and unions.

A schema comes from a client and may be malformed, so a node may be any value. `root` is the whole schema, in which
references are looked up. What makes no sense in a node restricts nothing.
"""

import functools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from llmrun.chat.schemas import MAX_DEPTH, Schema

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
# Tools that are described by hand often have Python's names for types.
_TYPE_NAMES = {each: each for each in (*_ALL_TYPES, "integer")} | {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")

_FOLLOWED_LEVELS = 4  # of unions in unions; a schema may refer to itself


def resolved(root: Schema, node: object) -> Schema:
    """Returns the node with its reference followed. One that leads nowhere stays."""
    for _ in range(MAX_DEPTH):
        if not isinstance(node, dict) or not str(node.get("$ref")).startswith("#"):
            break
        target: Any = root
        try:
            for step in node["$ref"].split("/")[1:]:
                key = unquote(step).replace("~1", "/").replace("~0", "~")  # JSON Pointer's escapes
                target = target[int(key) if isinstance(target, list) else key]
            node = _merged(target, {key: value for key, value in node.items() if key != "$ref"})
        except (LookupError, TypeError, ValueError):
            break
    return node if isinstance(node, dict) else {}


def typed_alternatives(root: Schema, node: object) -> list[Schema]:
    """Splits a node into the schemas that it is a union of. There is at least one, and each has exactly one type."""
    found = [typed for each in _branches(root, node, _FOLLOWED_LEVELS) for typed in _by_type(each)]
    return found or list(_by_type({}))


def properties_of(node: Schema) -> Schema:
    """Returns the properties that the node itself lists."""
    listed = node.get("properties")
    return listed if isinstance(listed, dict) else {}


def type_of(value: object) -> str:
    """Returns the name of a JSON value's type. That of an integer is "number" too."""
    return _TYPES.get(type(value), "null")


def _branches(root: Schema, node: object, depth: int) -> Iterator[Schema]:
    """Yields the branches of a node's unions, each together with what the node asks of all of them."""
    node = resolved(root, node)
    key = next((each for each in ("allOf", "anyOf", "oneOf") if isinstance(node.get(each), list)), None)
    if not (key and depth):
        yield node
        return
    shared = {name: value for name, value in node.items() if name != key}
    parts = [resolved(root, each) for each in node[key] if each is not False]
    for each in [functools.reduce(_merged, parts, shared)] if key == "allOf" else (_merged(shared, p) for p in parts):
        yield from _branches(root, each, depth - 1)


def _by_type(node: Schema) -> Iterator[Schema]:
    """Yields a node without unions once for each type that it allows."""
    values = [node["const"]] if "const" in node else node.get("enum")
    if values and isinstance(values, list):
        for kind in dict.fromkeys(map(type_of, values)):
            of_kind = [each for each in values if type_of(each) == kind]
            yield from map(_only, of_kind) if kind in ("object", "array") else [{"type": kind, "enum": of_kind}]
    else:
        rest = {key: value for key, value in node.items() if key != "enum"}
        kinds = _types_of(node) or (["object"] if "properties" in node else _ALL_TYPES)
        yield from (rest | {"type": each} for each in kinds)
    if node.get("nullable") is True:  # as OpenAPI writes it
        yield {"type": "null"}


def _only(value: dict[str, object] | list[object]) -> Schema:
    """Returns a schema that allows just this object or array."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _types_of(node: Schema) -> list[str]:
    """Returns the types that the node names, or none if one of them is unknown."""
    given = node.get("type")
    names = [str(each).strip().lower() for each in (given if isinstance(given, list) else str(given).split(","))]
    return [_TYPE_NAMES[each] for each in names] if _TYPE_NAMES.keys() >= set(names) else []


def _merged(first: Schema, second: Schema) -> Schema:
    """Returns a schema that asks what both do, except that the properties of either are allowed."""
    both = first | second
    unmerged = {}
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        if ours == theirs:
            continue
        if key == "properties":
            ours, theirs = properties_of(first), properties_of(second)
            both[key] = ours | {k: {"allOf": [ours[k], v]} if k in ours else v for k, v in theirs.items()}
        elif key == "items":
            both[key] = {"allOf": [ours, theirs]}
        elif key in ("required", "allOf") and isinstance(ours, list) and isinstance(theirs, list):
            both[key] = ours + theirs
        elif key == "enum" and isinstance(ours, list) and isinstance(theirs, list):
            both[key] = [each for each in ours if each in theirs]
        elif key == "type":
            both[key] = _common_types(_types_of(first), _types_of(second)) or theirs
        elif key in (*_LOWER_BOUNDS, *_UPPER_BOUNDS) and {type(ours), type(theirs)} <= {int, float}:
            both[key] = max(ours, theirs) if key in _LOWER_BOUNDS else min(ours, theirs)
        elif key in ("pattern", "multipleOf", "anyOf", "oneOf"):
            unmerged[key] = ours
    return _merged(both, {"allOf": [unmerged]}) if unmerged else both


def _common_types(ours: list[str], theirs: list[str]) -> list[str]:
    ours, theirs = ([*each, "integer"] if "number" in each else each for each in (ours, theirs))
    return [each for each in ours if each in theirs]
