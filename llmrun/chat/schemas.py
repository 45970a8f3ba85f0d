"""JSON Schemas, brought into the form in which a grammar is made of them."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from llmrun import checks
from llmrun.errors import ArgumentError

Schema = dict[str, Any]

MOST_BYTES, MOST_DEPTH = 2**20, 64

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BEYOND_GRAMMARS = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # looking around, and back references
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_WIDENING = frozenset(("additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "allOf", "$ref"))
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset((*_TYPES.values(), "null"))


def schema_of(name: str, value: object) -> Schema:
    """A copy, of a mapping or of a pydantic class's schema."""
    value = value.model_json_schema() if isinstance(value, type) and hasattr(value, "model_json_schema") else value
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a JSON Schema object or a pydantic class, not {checks.brief(value)}.")
    return dict(plain_json(name, value))


def plain_json(name: str, value: object) -> Any:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not JSON: {error}.") from None
    level = [copy := json.loads(checks.text(name, text))]
    for _ in range(MOST_DEPTH):
        parents = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [child for parent in parents for child in parent]
    if level or len(text) > MOST_BYTES:
        raise ArgumentError(f"{name} may have {MOST_BYTES:,} characters and {MOST_DEPTH} levels at most. Simplify it.")
    return copy


def for_grammar(schema: Schema, strict: bool) -> Schema:
    """Objects get only the properties that they list, or small models would invent more without end."""
    may_close = not re.search(r'"allOf": \[\{"\$ref": "[^"]*"\}, ', json.dumps(schema))

    def tidy(node: Schema, is_part: bool) -> None:
        for key in ("$schema", "$id", "x-guidance"):
            node.pop(key, None)
        if node.get("format") not in _FORMATS:  # by the standard, an unknown one is only a remark
            node.pop("format", None)
        for key, idle in (("propertyNames", {"type": "string"}), ("uniqueItems", False)):
            if node.get(key) == idle:
                del node[key]
        if not strict and _BEYOND_GRAMMARS.search(str(node.get("pattern"))):
            del node["pattern"]
        listed, required = node.get("properties"), node.get("required") or []
        is_whole = (
            isinstance(listed, dict) and isinstance(required, list) and all(str(each) in listed for each in required)
        )
        if may_close and listed and is_whole and not is_part and not _WIDENING & node.keys():
            node["additionalProperties"] = False

    return dict(_rewritten(schema, tidy))


def part_of(root: Schema, node: Schema) -> Schema:
    """As a schema of its own, whose references still hold."""

    def move(each: Schema, _: bool) -> None:
        if str(each.get("$ref")).startswith("#"):
            each["$ref"] = f"#/$defs/whole{each['$ref'][1:]}"

    if '"$ref"' not in json.dumps(node):
        return node
    return dict(_rewritten(node, move)) | {"$defs": {"whole": _rewritten(root, move)}}


def resolved(root: Schema, node: object) -> Schema:
    """What a reference points at. One that leads nowhere stays, for the grammar's compiler to name."""
    for _ in range(MOST_DEPTH):
        if not isinstance(node, dict) or not str(node.get("$ref")).startswith("#"):
            break
        target: Any = root
        try:
            for step in node["$ref"].split("/")[1:]:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            node = {**target, **{key: value for key, value in node.items() if key != "$ref"}}
        except (LookupError, TypeError, ValueError):
            break
    return node if isinstance(node, dict) else {}


def alternatives(root: Schema, node: object, depth: int = 4) -> list[Schema]:
    """Each has one type, or none if it doesn't say."""
    node = resolved(root, node)
    for key in ("anyOf", "oneOf", "allOf"):
        if depth and isinstance(branches := node.get(key), list) and (key != "allOf" or len(branches) == 1):
            rest = {name: value for name, value in node.items() if name != key}
            return [each for one in branches for each in alternatives(root, rest | resolved(root, one), depth - 1)]
    if isinstance(values := [node["const"]] if "const" in node else node.get("enum"), list):
        kinds = dict.fromkeys(map(type_of, values))
        return [{"type": kind, "enum": [each for each in values if type_of(each) == kind]} for kind in kinds]
    return [node | {"type": each} for each in node["type"]] if isinstance(node.get("type"), list) else [node]


def types_of(root: Schema, node: object) -> frozenset[str]:
    kinds = {str(each.get("type")).replace("integer", "number") for each in alternatives(root, node)}
    return frozenset(kinds) if kinds <= ALL_TYPES else ALL_TYPES


def properties_of(node: Schema) -> Schema:
    return listed if isinstance(listed := node.get("properties"), dict) else {}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _rewritten(node: Any, edit: Callable[[Schema, bool], None], is_part: bool = False) -> Any:
    """A copy. `edit` hears whether a node is only a part of an object's description."""
    if isinstance(node, list):
        return [_rewritten(each, edit, is_part) for each in node]
    if not isinstance(node, dict):
        return node
    edit(node := dict(node), is_part)
    for key in node.keys() & _NESTED:
        joins = key == "allOf" or (key.endswith("Of") and (is_part or "properties" in node))
        node[key] = _rewritten(node[key], edit, joins)
    for key in node.keys() & _NAMED:
        if isinstance(node[key], dict):
            node[key] = {name: _rewritten(each, edit) for name, each in node[key].items()}
    return node
