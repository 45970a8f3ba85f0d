"""Sorts a request's fields into the known, the ignored and the refused, and checks those that dialects share."""

from collections.abc import Collection, Container, Mapping
from typing import TypeVar

from llmrun import ArgumentError
from llmrun.config.checks import brief, one_of
from llmrun.server.http import Json
from llmrun.server.ignored_fields import note_ignored

Unsupported = Mapping[str, Container[object]]
"""Maps each field that llmrun doesn't support to its values that ask for nothing, which many clients send anyway."""

T = TypeVar("T")

ONE_PLAIN_CHOICE: Unsupported = {
    "n": (1,),
    "n_cmpl": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (False,),
}
"""What a route refuses if its reply has no place for further choices or for log probabilities."""

ANY_OBJECT = {"type": "object"}  # the schema of JSON mode

_FORMAT_METADATA = ("name", "description", "strict")  # a schema is always enforced


def supported_fields(
    given: Mapping[str, object] | None,
    known: Collection[str],
    ignored: Collection[str] = (),
    unsupported: Unsupported | None = None,
    where: str = "",
) -> Json:
    """Returns the `known` fields that are not null, and notes the unknown ones as ignored.

    The `ignored` fields are metadata, which changes nothing in a reply and is dropped in silence. An `unsupported` one
    raises ArgumentError unless it asks for nothing. `where` is the object's path, as for `note_ignored`.
    """
    fields = {}
    for name, value in (given or {}).items():
        if name in ignored:
            continue
        if unsupported and name in unsupported:
            if value is not None and value not in unsupported[name]:
                path = f"{where}.{name}" if where else name
                raise ArgumentError(f"llmrun doesn't support {path} (got {brief(value)}). Leave it out.")
        elif name not in known:
            note_ignored(name, where)
        elif value is not None:
            fields[name] = value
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
    fields = supported_fields(format, ("type", "json_schema", "schema"), _FORMAT_METADATA, where=name)
    if "json_schema" in fields:
        where = f"{name}.json_schema"
        fields = supported_fields(
            optional_object(where, fields["json_schema"]), ("schema",), _FORMAT_METADATA, where=where
        )
    schema = fields.get("schema")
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


def without_form_artifacts(settings: Mapping[str, object]) -> Json:
    """Returns settings as a client's form meant them. A slider may give 40.0 for 40, and a blank field a stop of ""."""
    meant: Json = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in settings.items()
    }
    if "stop" in meant:
        stops = meant["stop"] if isinstance(meant["stop"], list) else [meant["stop"]]
        meant["stop"] = [each for each in stops if each != ""]
    return meant
