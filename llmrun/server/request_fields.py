"""Checks the fields that the requests of several dialects have in common, and refuses those that llmrun lacks."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from llmrun import ArgumentError
from llmrun.config.checks import brief, known_names, one_of
from llmrun.server.http import Json

Unsupported = Mapping[str, tuple[object, ...]]
"""Maps each field that llmrun doesn't support to its values that ask for nothing, which many clients send anyway."""

T = TypeVar("T")

ANY_OBJECT = {"type": "object"}  # the schema of JSON mode


def supported_fields(
    given: Mapping[str, object] | None,
    known: Collection[str],
    ignored: Collection[str] = (),
    unsupported: Unsupported | None = None,
) -> Json:
    """Returns the `known` fields that are not null, so that no field is ever dropped by accident.

    The `ignored` fields are metadata, which changes nothing in a reply. An `unsupported` one must ask for nothing. Any
    other field raises ArgumentError.
    """
    fields = {name: value for name, value in (given or {}).items() if value is not None and name not in ignored}
    for name, allowed in (unsupported or {}).items():
        value = fields.pop(name, None)
        if value is not None and value not in allowed:
            raise ArgumentError(f"llmrun doesn't support {name} (got {brief(value)}). Leave it out.")
    known_names("known field", fields, known)
    return fields


def optional_object(name: str, value: object) -> Json:
    """Returns a JSON object as it is, and an empty one for null. `name` is for errors."""
    if value is not None and not isinstance(value, dict):
        raise ArgumentError(f"{name} must be an object, not {brief(value)}.")
    return value or {}


def schema_of_format(name: str, value: object) -> object:
    """Returns the JSON Schema that a format asks for, or None for plain text.

    The format is OpenAI's `response_format` or `text.format`, or Anthropic's `output_config.format`.
    """
    format = optional_object(name, value) or {"type": "text"}
    kind = one_of(f"{name}.type", format.get("type"), ("text", "json_object", "json_schema"))
    schema = optional_object(f"{name}.json_schema", format.get("json_schema", format)).get("schema")
    if kind == "text":
        return None
    if kind == "json_schema" and schema is None:
        raise ArgumentError(f"{name} has the type json_schema, but no schema. Add one.")
    return ANY_OBJECT if schema is None else schema


def value_of_synonyms(what: str, values: Mapping[str, T | None]) -> T | None:
    """Returns the value of fields that mean the same, or None if none is given. Raises ArgumentError if they differ."""
    given = {name: value for name, value in values.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(other != first for other in given.values()):
        raise ArgumentError(f"The {what} {brief(given)} disagree. Give one.")
    return first


def as_batch(name: str, value: object, max_texts: int) -> list[Any]:
    """Returns a list of inputs, from a text, a list of token ids, or a list of either."""
    texts = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    if len(texts) > max_texts:
        raise ArgumentError(f"{name} lists {len(texts)} texts. Send {max_texts} at most in one request.")
    return texts
