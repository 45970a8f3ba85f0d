"""What the dialects' requests have in common: fields that llmrun doesn't honour, and ways to ask for JSON."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from llmrun import ArgumentError
from llmrun.config.checks import brief, known_names, one_of
from llmrun.server.http import Json

Neutral = Mapping[str, tuple[object, ...]]
"""What llmrun doesn't do, with the values that ask for nothing. Many clients send those by default."""

T = TypeVar("T")

ANY_OBJECT = {"type": "object"}


def honoured(
    given: Mapping[str, object] | None, known: Collection[str], metadata: Collection[str], neutral: Neutral
) -> Json:
    """The known fields that have a value. Metadata changes nothing in a reply."""
    fields = {name: value for name, value in (given or {}).items() if value is not None and name not in metadata}
    for name in [each for each in neutral if each in fields]:
        if (value := fields.pop(name)) not in neutral[name]:
            raise ArgumentError(f"llmrun doesn't support {name} (got {brief(value)}). Leave it out.")
    known_names("known field", fields, known)
    return fields


def an_object(name: str, value: object) -> Json:
    if value is not None and not isinstance(value, dict):
        raise ArgumentError(f"{name} must be an object, not {brief(value)}.")
    return value or {}


def schema_in(name: str, value: object) -> object:
    """Of OpenAI's `response_format` or `text.format`, or Anthropic's `output_config.format`."""
    format = an_object(name, value) or {"type": "text"}
    kind = one_of(f"{name}.type", format.get("type"), ("text", "json_object", "json_schema"))
    schema = an_object(f"{name}.json_schema", format.get("json_schema", format)).get("schema")
    if kind == "json_schema" and schema is None:
        raise ArgumentError(f"{name} has the type json_schema, but no schema. Add one.")
    return None if kind == "text" else ANY_OBJECT if schema is None else schema


def agreed(what: str, values: Mapping[str, T | None]) -> T | None:
    """The one value of fields that mean the same."""
    given = {name: value for name, value in values.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(other != first for other in given.values()):
        raise ArgumentError(f"The {what} {brief(given)} disagree. Give one.")
    return first
