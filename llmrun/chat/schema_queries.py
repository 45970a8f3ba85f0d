"""Answers what a node of a JSON Schema allows, through references and unions.

A schema comes from a client and may be malformed, so a node may be any value. `root` is the whole schema, in which
references are looked up.
"""

from typing import Any
from urllib.parse import unquote

from llmrun.chat.schemas import MAX_DEPTH, Schema

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset((*_TYPES.values(), "null"))

_FOLLOWED_LEVELS = 4  # of unions in unions, or of arrays in arrays; a schema may refer to itself


def resolved(root: Schema, node: object) -> Schema:
    """Returns the node with its reference followed. One that leads nowhere stays, for llguidance to report."""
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


def alternatives(root: Schema, node: object, depth: int = _FOLLOWED_LEVELS) -> list[Schema]:
    """Splits a node into the schemas that it is a union of. Each has one type, or none if the node doesn't say."""
    node = resolved(root, node)
    for key in ("anyOf", "oneOf", "allOf"):
        branches = node.get(key)
        if depth and isinstance(branches, list) and (key != "allOf" or len(branches) == 1):
            shared = {name: value for name, value in node.items() if name != key}
            merged = (_merged(shared, resolved(root, branch)) for branch in branches)
            return [each for branch in merged for each in alternatives(root, branch, depth - 1)]
    values = [node["const"]] if "const" in node else node.get("enum")
    if isinstance(values, list):
        present = dict.fromkeys(map(_type_of, values))
        return [{"type": kind, "enum": [each for each in values if _type_of(each) == kind]} for kind in present]
    kinds = node.get("type")
    if not kinds and ("properties" in node or _joins_objects(root, node)):
        kinds = "object"
    if kinds and isinstance(kinds, str):
        kinds = [each.strip() for each in kinds.split(",")]
    if kinds and isinstance(kinds, list):
        return [node | {"type": each} for each in kinds]
    return [node]


def may_be(root: Schema, node: object, value: object, depth: int = _FOLLOWED_LEVELS) -> bool:
    """Returns whether the node allows the value, going by types and enums alone."""
    for each in alternatives(root, node):
        if _type_of(value) in types_of(root, each) and value in (each.get("enum") or [value]):
            items = value if depth and isinstance(value, list) else ()
            if all(may_be(root, each.get("items"), item, depth - 1) for item in items):
                return True
    return False


def types_of(root: Schema, node: object) -> frozenset[str]:
    """Returns the types that the node allows, with integers as numbers. If it doesn't say, it allows all."""
    kinds = {str(each.get("type")).replace("integer", "number") for each in alternatives(root, node)}
    return frozenset(kinds) if kinds <= ALL_TYPES else ALL_TYPES


def properties_of(node: Schema) -> Schema:
    """Returns the properties that the node itself lists."""
    listed = node.get("properties")
    return listed if isinstance(listed, dict) else {}


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _merged(first: Schema, second: Schema) -> Schema:
    """Returns a schema with the properties and required keys of both. In other keywords, the second wins."""
    both = first | second
    if "properties" in both:
        both["properties"] = properties_of(first) | properties_of(second)
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        both["required"] = first["required"] + second["required"]
    return both


def _joins_objects(root: Schema, node: Schema) -> bool:
    parts = node.get("allOf")
    return isinstance(parts, list) and any("properties" in resolved(root, each) for each in parts)
