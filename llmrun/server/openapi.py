"""Describes requests' bodies for /openapi.json. The routes read their bodies themselves, so FastAPI can't."""

from collections.abc import Collection
from typing import Any

import pydantic

from llmrun.config import checks
from llmrun.config.sampling_params import SETTINGS

OBJECT = {"type": "object"}
TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
MESSAGES = {
    "type": "array",
    "items": {
        "type": "object",
        "required": ["role"],
        "properties": {
            "role": {"enum": ["system", "developer", "user", "assistant", "tool"]},
            "content": {"anyOf": [TEXT, {"type": "array", "items": OBJECT}, {"type": "null"}]},
            "tool_calls": {"type": "array", "items": OBJECT},
            "tool_call_id": TEXT,
        },
    },
}

_TEXT_OR_TEXTS = {"anyOf": [TEXT, {"type": "array", "items": TEXT}]}
_TYPES_BY_CHECK: dict[object, str] = {checks.integer: "integer", checks.number: "number", checks.flag: "boolean"}


def sampling_fields(without: Collection[str] = ()) -> dict[str, Any]:
    """Returns the schema of each sampling setting, which follows from the setting's check."""
    schemas = {name: _schema_of_check(check) for name, check in SETTINGS.items()} | {"logit_bias": OBJECT}
    return {name: schema for name, schema in schemas.items() if name not in without}


def operation(body_type: type[pydantic.BaseModel], required: bool = True) -> dict[str, Any]:
    """Returns what OpenAPI says of a route's body and errors. It adds the body's `openapi_fields` to its own."""
    schema = body_type.model_json_schema()
    definitions = schema.pop("$defs", {})
    for each in (schema, *definitions.values()):
        each.pop("description", None)  # a class's docstring is for readers of the code
    schema = _inlined(schema, definitions)
    schema["properties"] |= getattr(body_type, "openapi_fields", {})
    return {
        "requestBody": {"required": required, "content": {"application/json": {"schema": schema}}},
        "responses": {"default": {"description": "An error, in the shape of the route's API"}},
    }


def _schema_of_check(check: Any) -> dict[str, Any]:
    """Returns the schema of what a check allows. The check is a `functools.partial`, with its bounds as keywords."""
    if check.func not in _TYPES_BY_CHECK:
        return _TEXT_OR_TEXTS
    schema = {"type": _TYPES_BY_CHECK[check.func]}
    if "low" in check.keywords:
        schema["minimum"] = check.keywords["low"]
    if "high" in check.keywords:
        schema["maximum"] = check.keywords["high"]
    return schema


def _inlined(node: Any, definitions: dict[str, Any]) -> Any:
    """Returns a copy with definitions in place of references, which would point nowhere in the whole document."""
    if isinstance(node, list):
        return [_inlined(each, definitions) for each in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    return {key: _inlined(value, definitions) for key, value in node.items()}
