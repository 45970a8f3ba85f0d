"""Describes a request's body for /openapi.json. The routes read their bodies themselves, so FastAPI can't."""

from typing import Any

import pydantic

from llmrun.config import checks
from llmrun.config.sampling_params import SETTINGS

_TEXTS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
_TYPES: dict[object, str] = {checks.integer: "integer", checks.number: "number", checks.flag: "boolean"}

OBJECT, TEXT, FLAG = {"type": "object"}, {"type": "string"}, {"type": "boolean"}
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


def settings() -> dict[str, Any]:
    def schema(check: Any) -> dict[str, Any]:
        bounds = {
            word: check.keywords[key]
            for key, word in (("low", "minimum"), ("high", "maximum"))
            if key in check.keywords
        }
        return {"type": _TYPES[check.func], **bounds} if check.func in _TYPES else _TEXTS

    return {name: schema(check) for name, check in SETTINGS.items()} | {"logit_bias": OBJECT}


def operation(shape: type[pydantic.BaseModel], required: bool = True) -> dict[str, Any]:
    """A shape's `described` has the fields that it passes on, for the Python API to check."""
    schema = shape.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, dict):
            node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
            return {key: inline(value) for key, value in node.items()}
        return list(map(inline, node)) if isinstance(node, list) else node

    schema = inline(schema)
    schema["properties"] |= getattr(shape, "described", {})
    return {
        "requestBody": {"required": required, "content": {"application/json": {"schema": schema}}},
        "responses": {"default": {"description": "An error, in the shape of the route's API"}},
    }
