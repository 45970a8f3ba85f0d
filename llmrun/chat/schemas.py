"""Checks the JSON Schemas and other JSON values that a request brings."""

import json
from collections.abc import Mapping
from typing import Any

from llmrun.config import checks
from llmrun.errors import ArgumentError
from llmrun.outputs import is_pydantic_class, type_adapter

Schema = dict[str, Any]

MAX_LENGTH = 2**20  # characters of the JSON
MAX_DEPTH = 64


def schema_of(name: str, value: object) -> Schema:
    """Returns a checked copy of a mapping, or of the schema that pydantic gives a type. `name` is for errors."""
    # No value that came as JSON reaches pydantic, which would evaluate a string as the name of a type.
    if value is None or isinstance(value, str | bytes | list | tuple | int | float):
        raise ArgumentError(f"{name} must be a JSON Schema object or a type, not {checks.brief(value)}.")
    if isinstance(value, Mapping):
        return dict(plain_json(name, value))
    return _enforceable(plain_json(name, _schema_of_type(name, value)))


def _enforceable(schema: Schema) -> Schema:
    """Returns pydantic's schema with its sets, and its dicts of a few keys, in keywords that a grammar can enforce."""

    def restated(node: Schema) -> Schema:
        if node.get("uniqueItems") is True:  # pydantic drops the repeats itself
            del node["uniqueItems"]
        if node.get("type") == "object" and (names := node.get("propertyNames")):
            names = schema.get("$defs", {}).get(names.get("$ref", "").rpartition("/")[2], names)
            if keys := names.get("enum") or ([names["const"]] if "const" in names else None):
                del node["propertyNames"]
                node["properties"] = dict.fromkeys(map(str, keys), node.pop("additionalProperties", True))
        return node

    return dict(json.loads(json.dumps(schema), object_hook=restated))


def _schema_of_type(name: str, value: Any) -> object:
    try:
        return value.model_json_schema() if is_pydantic_class(value) else type_adapter(value).json_schema()
    except Exception as error:  # pydantic has no one error for what is not a type
        cause = str(error).partition("\n")[0]
        raise ArgumentError(
            f"{name} must be a JSON Schema object or a type that pydantic takes, not {checks.brief(value)}: {cause}"
        ) from None


def plain_json(name: str, value: object) -> Any:
    """Returns a copy made of JSON's own types. Raises ArgumentError if the value is not JSON, or is too large."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not JSON: {error}.") from None
    if len(text) <= MAX_LENGTH:
        copy = json.loads(checks.text(name, text))
        if not _is_too_deep(copy):
            return copy
    raise ArgumentError(f"{name} may have {MAX_LENGTH:,} characters and {MAX_DEPTH} levels at most. Simplify it.")


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        parents = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [child for parent in parents for child in parent]
    return bool(level)
