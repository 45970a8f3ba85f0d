"""JSON Schemas, brought into the form in which a grammar is made of them."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from llmrun.config import checks
from llmrun.errors import ArgumentError

Schema = dict[str, Any]

MOST_BYTES, MOST_DEPTH = 2**20, 64

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BEYOND_GRAMMARS = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # looking around, and back references
_JAVASCRIPT = re.compile(r"\\[pPux]\{\w+\}|\\.|\[\^\]|\[(?:[^\]\\]|\\.)*\]|\{(?!\d+,?\d*\})")
_IDLE: Schema = {"propertyNames": {"type": "string"}, "uniqueItems": False}
_BOUNDS, _LARGEST = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), 2**53 - 1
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
    level = [copy := json.loads(checks.text(name, text)) if len(text) <= MOST_BYTES else None]
    for _ in range(MOST_DEPTH):
        parents = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [child for parent in parents for child in parent]
    if level or len(text) > MOST_BYTES:
        raise ArgumentError(f"{name} may have {MOST_BYTES:,} characters and {MOST_DEPTH} levels at most. Simplify it.")
    return copy


def for_grammar(schema: Schema, strict: bool) -> Schema:
    """Objects get only the properties that they list, or small models would invent more without end."""
    inherits = False

    def tidy(node: Schema, _: bool) -> None:
        nonlocal inherits
        _restate(node)
        if not strict:
            _loosen(node)
        parts = [*(node["allOf"] if isinstance(node.get("allOf"), list) else ()), node]
        has_reference = any(isinstance(each, dict) and "$ref" in each for each in parts)
        inherits |= has_reference and (len(parts) > 2 or "properties" in node)

    def close(node: Schema, is_part: bool) -> None:
        listed, required = properties_of(node), node.get("required", [])
        is_whole = isinstance(required, list) and all(str(each) in listed for each in required)
        if listed and is_whole and not is_part and not _WIDENING & node.keys():
            node["additionalProperties"] = False

    tidied = _rewritten(schema, tidy)
    return dict(tidied if inherits else _rewritten(tidied, close))


def _restate(node: Schema) -> None:
    """In keywords that llguidance has, without changing what is valid."""
    for key, value in list(node.items()):
        is_idle = (value is None and key != "const") or _IDLE.get(key, ...) == value
        is_remark = key in ("$schema", "$id", "x-guidance") or (key == "format" and value not in _FORMATS)
        if is_idle or is_remark:
            del node[key]
        elif key in _BOUNDS and isinstance(value, int | float) and abs(value) > _LARGEST:
            node[key] = _LARGEST if value > 0 else -_LARGEST
        elif key.startswith(("min", "max")) and isinstance(value, float) and value.is_integer():
            node[key] = int(value)
    if isinstance(options := node.get("anyOf"), list):
        node["anyOf"] = [each for each in options if each != {"not": {}}]  # zod's "undefined"
    if isinstance(kind := node.get("type"), str) and "," in kind:  # as Ollama's client writes a union
        node["type"] = [each.strip() for each in kind.split(",")]
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = _JAVASCRIPT.sub(_in_rust, pattern)
    match node:
        case {"propertyNames": {"enum": list(names)}} if "properties" not in node:
            del node["propertyNames"]
            node["properties"] = dict.fromkeys(map(str, names), node.pop("additionalProperties", {}))


def _in_rust(match: re.Match[str]) -> str:
    """JavaScript takes a bracket in a class, or a brace that counts nothing, as itself."""
    if (text := match[0]) in ("[^]", "{"):
        return r"\{" if text == "{" else "(?s:.)"
    return text[0] + re.sub(r"\\.|\[", lambda each: {"[": r"\[", r"\0": r"\x00"}.get(each[0], each[0]), text[1:])


def _loosen(node: Schema) -> None:
    """Drops what llguidance would refuse even when it is lenient."""
    if _BEYOND_GRAMMARS.search(str(node.get("pattern"))):
        del node["pattern"]
    if isinstance(patterns := node.get("patternProperties"), dict) and len(patterns) > 1:  # they may overlap
        del node["patternProperties"]
        node["additionalProperties"] = True
    if isinstance(kind := node.get("type"), str) and kind not in (*ALL_TYPES, "integer"):
        del node["type"]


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
            node = _joined(target, {key: value for key, value in node.items() if key != "$ref"})
        except (LookupError, TypeError, ValueError):
            break
    return node if isinstance(node, dict) else {}


def alternatives(root: Schema, node: object, depth: int = 4) -> list[Schema]:
    """Each has one type, or none if it doesn't say."""
    node = resolved(root, node)
    for key in ("anyOf", "oneOf", "allOf"):
        if depth and isinstance(branches := node.get(key), list) and (key != "allOf" or len(branches) == 1):
            rest = {name: value for name, value in node.items() if name != key}
            joined = (_joined(rest, resolved(root, one)) for one in branches)
            return [each for one in joined for each in alternatives(root, one, depth - 1)]
    if isinstance(values := [node["const"]] if "const" in node else node.get("enum"), list):
        present = dict.fromkeys(map(type_of, values))
        return [{"type": kind, "enum": [each for each in values if type_of(each) == kind]} for kind in present]
    kinds = node.get("type") or ("object" if "properties" in node or _joins_objects(root, node) else None)
    if isinstance(kinds, str):
        kinds = [each.strip() for each in kinds.split(",")]
    return [node | {"type": each} for each in kinds] if isinstance(kinds, list) else [node]


def _joined(a: Schema, b: Schema) -> Schema:
    both = a | b
    if "properties" in both:
        both["properties"] = properties_of(a) | properties_of(b)
    if isinstance(a.get("required"), list) and isinstance(b.get("required"), list):
        both["required"] = a["required"] + b["required"]
    return both


def _joins_objects(root: Schema, node: Schema) -> bool:
    return isinstance(parts := node.get("allOf"), list) and any("properties" in resolved(root, each) for each in parts)


def may_be(root: Schema, node: object, value: object, depth: int = 4) -> bool:
    """Going by types and enums alone."""
    for each in alternatives(root, node):
        if type_of(value) in types_of(root, each) and value in (each.get("enum") or [value]):
            items = value if depth and isinstance(value, list) else ()
            if all(may_be(root, each.get("items"), item, depth - 1) for item in items):
                return True
    return False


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
