"""Rewrites JSON Schemas, as real clients send them, into the form that llguidance compiles to a grammar."""

import json
import re
from collections.abc import Callable
from typing import Any

from llmrun.chat.schema_alternatives import is_pointer, properties_of
from llmrun.chat.schemas import Schema

_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# An escape, a character class (which may be unclosed), or a brace that starts no repeat count.
_JAVASCRIPT_SYNTAX = re.compile(r"\\[pPux]\{\w+\}|\\.|\[\^\]|\[(?:[^\]\\]|\\.)*\]?|\{(?!\d+,?\d*\})")
_NO_OPS: Schema = {"propertyNames": {"type": "string"}, "uniqueItems": False}  # with these values, all is valid
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MAX_EXACT_INTEGER = 2**53 - 1  # in a double
# Keywords whose values are schemas: under names, or directly or in a list.
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# With one of these, an object may have properties that it doesn't list.
_WIDENING = frozenset(
    (
        *("additionalProperties", "patternProperties", "minProperties", "unevaluatedProperties"),
        *("anyOf", "oneOf", "allOf", "$ref", "if", "dependencies", "dependentSchemas"),
    )
)


def for_grammar(schema: Schema) -> Schema:
    """Returns a copy in the keywords that llguidance has.

    Objects get only the properties that they list, or small models would invent more without end. That is left out if
    any object extends another, since closing the base would forbid the added properties.
    """
    has_inheritance = False

    def tidy(node: Schema, _is_partial: bool) -> None:
        nonlocal has_inheritance
        _restate(node)
        if _extends_a_reference(node):
            has_inheritance = True

    tidied = _rewritten(schema, tidy)
    return dict(tidied if has_inheritance else _rewritten(tidied, _close_object))


def part_of(root: Schema, node: Schema) -> Schema:
    """Returns a node of `root` as a schema of its own, whose references still hold."""

    def redirect(each: Schema, _is_partial: bool) -> None:
        if is_pointer(each.get("$ref")):
            each["$ref"] = f"#/$defs/whole{each['$ref'][1:]}"

    if '"$ref"' not in json.dumps(node):
        return node
    return dict(_rewritten(node, redirect)) | {"$defs": {"whole": _rewritten(root, redirect)}}


def _extends_a_reference(node: Schema) -> bool:
    parts = node["allOf"] if isinstance(node.get("allOf"), list) else []
    has_reference = any(isinstance(each, dict) and "$ref" in each for each in (*parts, node))
    return has_reference and (len(parts) > 1 or "properties" in node)


def _close_object(node: Schema, is_partial: bool) -> None:
    """Forbids unlisted properties, if the node is an object's whole description."""
    listed = properties_of(node)
    required = node.get("required", [])
    lists_all_required = isinstance(required, list) and all(str(each) in listed for each in required)
    if listed and lists_all_required and not is_partial and not _WIDENING & node.keys():
        node["additionalProperties"] = False


def _restate(node: Schema) -> None:
    """Puts the node into keywords that llguidance has, without changing what is valid."""
    for key, value in list(node.items()):
        is_no_op = (value is None and key != "const") or (key in _NO_OPS and value == _NO_OPS[key])
        is_annotation = key in ("$schema", "$id", "x-guidance") or (key == "format" and value not in _ENFORCED_FORMATS)
        if is_no_op or is_annotation:
            del node[key]
        elif key in _BOUNDS and isinstance(value, int | float) and abs(value) > _MAX_EXACT_INTEGER:
            node[key] = _MAX_EXACT_INTEGER if value > 0 else -_MAX_EXACT_INTEGER
        elif key.startswith(("min", "max")) and isinstance(value, float) and value.is_integer():
            node[key] = int(value)
    if isinstance(node.get("anyOf"), list):
        node["anyOf"] = [each for each in node["anyOf"] if each != {"not": {}}]  # zod's "undefined"
    if isinstance(node.get("type"), str) and "," in node["type"]:  # as Ollama's client writes a union
        node["type"] = [each.strip() for each in node["type"].split(",")]
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _JAVASCRIPT_SYNTAX.sub(_in_rust_syntax, node["pattern"])
    match node:
        case {"propertyNames": {"enum": list(names)}} if "properties" not in node:
            del node["propertyNames"]
            node["properties"] = dict.fromkeys(map(str, names), node.pop("additionalProperties", {}))


def _in_rust_syntax(match: re.Match[str]) -> str:
    """Escapes what JavaScript takes literally and Rust doesn't: a bracket in a class, or a brace with no count."""
    text = match[0]
    if text == "{":
        return r"\{"
    if text == "[^]":
        return "(?s:.)"
    replacements = {"[": r"\[", r"\0": r"\x00"}
    return text[0] + re.sub(r"\\.|\[", lambda each: replacements.get(each[0], each[0]), text[1:])


def _rewritten(node: Any, edit: Callable[[Schema, bool], None], is_partial: bool = False) -> Any:
    """Returns a copy in which `edit` has changed each node, from the top down.

    `edit` is also told whether the node describes only a part of an object, as a branch of `allOf` does.
    """
    if isinstance(node, list):
        return [_rewritten(each, edit, is_partial) for each in node]
    if not isinstance(node, dict):
        return node
    node = dict(node)
    edit(node, is_partial)
    for key in node.keys() & _SUBSCHEMAS:
        are_partial = key == "allOf" or (key in ("anyOf", "oneOf") and (is_partial or "properties" in node))
        node[key] = _rewritten(node[key], edit, are_partial)
    for key in node.keys() & _NAMED_SUBSCHEMAS:
        if isinstance(node[key], dict):
            node[key] = {name: _rewritten(each, edit) for name, each in node[key].items()}
    return node
