"""Checks the JSON Schemas and other JSON values that a request brings."""

import json
from collections.abc import Mapping
from typing import Any

from llmrun.config import checks
from llmrun.errors import ArgumentError

Schema = dict[str, Any]

MAX_LENGTH = 2**20  # characters of the JSON
MAX_DEPTH = 64


def schema_of(name: str, value: object) -> Schema:
    """Returns a checked copy of a mapping, or of a pydantic class's schema. `name` is for errors."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a JSON Schema object or a pydantic class, not {checks.brief(value)}.")
    return dict(plain_json(name, value))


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
