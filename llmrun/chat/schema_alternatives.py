"""Splits a node of a JSON Schema into alternatives of one type each, by following its references and unions.

A schema comes from a client and may be malformed, so a node may be any value. `root` is the whole schema, in which
references are looked up. What makes no sense in a node restricts nothing.
"""

import functools
import itertools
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
_MAX_ALTERNATIVES = 1000  # of one node. Unions in unions multiply.


def resolved(root: Schema, node: object) -> Schema:
    """Returns the node with its reference followed. One that leads nowhere stays."""
    for _ in range(MAX_DEPTH):
        if not isinstance(node, dict) or not is_pointer(node.get("$ref")):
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


def is_pointer(reference: object) -> bool:
    """Returns whether a `$ref` is a path in its own schema, and not an anchor's name or another schema's address."""
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def typed_alternatives(root: Schema, node: object) -> list[Schema]:
    """Splits a node into the schemas that it is a union of. There is at least one, and each has exactly one type.

    What is too deep or too wide to split stays in them as a union.
    """
    typed = (each for branch in _branches(root, node) for each in _by_type(branch))
    found = list(itertools.islice(typed, _MAX_ALTERNATIVES + 1))
    if len(found) > _MAX_ALTERNATIVES:
        return list(_by_type({"allOf": [node]}))
    return found or list(_by_type({}))


def properties_of(node: Schema) -> Schema:
    """Returns the properties that the node itself lists."""
    listed = node.get("properties")
    return listed if isinstance(listed, dict) else {}


def type_of(value: object) -> str:
    """Returns the name of a JSON value's type. That of an integer is "number" too."""
    return _TYPES.get(type(value), "null")


def _branches(root: Schema, node: object) -> list[Schema]:
    """Returns the branches of a node's unions, or as many as show that they are too many."""
    branches = [resolved(root, node)]
    for _ in range(_FOLLOWED_LEVELS):
        split = (each for branch in branches for each in _split_once(root, branch))
        branches = list(itertools.islice(split, _MAX_ALTERNATIVES + 1))
        if len(branches) > _MAX_ALTERNATIVES:
            break
    return branches


def _split_once(root: Schema, node: Schema) -> Iterator[Schema]:
    """Yields the branches of the node's first union, each together with what the node asks of all of them."""
    key = next((each for each in ("allOf", "anyOf", "oneOf") if isinstance(node.get(each), list)), None)
    if key is None or (key == "allOf" and len(node[key]) > _MAX_ALTERNATIVES):
        yield node
        return
    shared = {name: value for name, value in node.items() if name != key}
    parts = (resolved(root, each) for each in node[key] if each is not False)
    if key == "allOf":
        yield functools.reduce(_merged, parts, shared)
    else:
        yield from (_merged(shared, each) for each in parts)


def _by_type(node: Schema) -> Iterator[Schema]:
    """Yields a node without unions once for each type that it allows."""
    values = [node["const"]] if "const" in node else node.get("enum")
    if values and isinstance(values, list):
        for kind in dict.fromkeys(map(type_of, values)):
            of_kind = [each for each in values if type_of(each) == kind]
            if kind in ("object", "array"):
                yield from map(_only, of_kind)
            else:
                yield {"type": kind, "enum": of_kind}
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
    unmerged = {}  # keywords of the first that can't be joined with the second's
    for key in first.keys() & second.keys():
        ours = first[key]
        theirs = second[key]
        if ours == theirs:
            continue
        if key == "properties":
            both[key] = _merged_properties(properties_of(first), properties_of(second))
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


def _merged_properties(ours: Schema, theirs: Schema) -> Schema:
    shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours.keys() & theirs.keys()}
    return ours | theirs | shared


def _common_types(ours: list[str], theirs: list[str]) -> list[str]:
    return [each for each in _with_integer(ours) if each in _with_integer(theirs)]


def _with_integer(types: list[str]) -> list[str]:
    return [*types, "integer"] if "number" in types else types
