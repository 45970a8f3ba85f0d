"""Checks the tools of a request, which may be plain functions."""

import collections
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmrun.chat.schema_alternatives import resolved
from llmrun.chat.schema_queries import may_be
from llmrun.chat.schemas import Schema, schema_of
from llmrun.config import checks
from llmrun.errors import ArgumentError, did_you_mean

GivenTools = Iterable[Callable[..., object] | Mapping[str, Any]]

MAX_TOOLS = 512

_NAME = re.compile(r"\w[\w.:/-]{0,127}")
_MODES = ("auto", "required", "none")


@dataclass(frozen=True)
class Tool:
    """Holds one checked function tool. Its parameters are the JSON Schema of an object."""

    name: str
    description: str
    parameters: Schema = field(compare=False)
    strict: bool = False  # a keyword that no grammar can enforce is an error
    is_open: bool = False  # its schema allows keys that it doesn't list, even if it lists none
    _parameters_json: str = field(init=False, repr=False)  # by which tools are compared and hashed

    def __post_init__(self) -> None:
        object.__setattr__(self, "_parameters_json", json.dumps(self.parameters))

    def for_template(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's form, which chat templates expect."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolSet:
    """Holds a request's tools, and what its `tool_choice` and `parallel_tool_calls` allow."""

    shown: tuple[Tool, ...] = ()  # the prompt lists all, so that a change of tool_choice keeps the prefix cache
    callable: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True


def tool_set_of(given: GivenTools | None, choice: object, parallel: object) -> ToolSet:
    """Checks a request's `tools`, `tool_choice` and `parallel_tool_calls`. Raises ArgumentError for a bad one."""
    entries = () if given is None else checks.items("tools", given)
    if len(entries) > MAX_TOOLS:
        raise ArgumentError(f"There are {len(entries)} tools. Give {MAX_TOOLS} at most.")
    tools = tuple(_tool(f"tools[{index}]", each) for index, each in enumerate(entries))
    names = collections.Counter(each.name for each in tools)
    if twice := [name for name, count in names.items() if count > 1]:
        raise ArgumentError(f"Two tools are named {twice[0]!r}. Rename one.")
    is_parallel = parallel is None or checks.flag("parallel_tool_calls", parallel)
    if choice == "required" and not tools:
        raise ArgumentError("tool_choice requires a call, but there are no tools. Give some.")
    if choice is None or choice in _MODES:
        return ToolSet(tools, () if choice == "none" else tools, required=choice == "required", parallel=is_parallel)
    # One tool is chosen: as {"function": {"name": ...}}, as {"name": ...}, as a Python function, or by its name.
    named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = named.get("name") if isinstance(named, Mapping) else getattr(named, "__name__", named)
    if not isinstance(name, str) or name not in names:
        raise ArgumentError(
            f"tool_choice must be {', '.join(_MODES)} or one of the tools, not {checks.brief(choice)}."
            f"{did_you_mean(str(name), names)}"
        )
    return ToolSet(tools, tuple(each for each in tools if each.name == name), required=True, parallel=False)


def _tool(where: str, given: object) -> Tool:
    if callable(given):
        given = describe_function(where, given)
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind and kind != "function":
        raise ArgumentError(f"{where} has type {checks.brief(kind)}, and llmrun has only function tools. Leave it out.")
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping):
        raise ArgumentError(f"{where} must be a function, or have a name and parameters; not {checks.brief(given)}.")
    checks.known_names(f"field of {where}", map(str, function), ("type", "name", "description", "parameters", "strict"))
    name = checks.text(f"{where}.name", function.get("name"))
    if not _NAME.fullmatch(name):
        raise ArgumentError(f"{where} is named {checks.brief(name)}. Use up to 128 letters, digits and _-.:/")
    schema = schema_of(f"{where}.parameters", function.get("parameters") or {})
    parameters = resolved(schema, schema)
    if not may_be(parameters, {"type": parameters.get("type")}, {}):
        raise ArgumentError(f"{where}.parameters must have the type 'object', not {checks.brief(parameters['type'])}.")
    # Many templates count on both of these.
    completed = parameters | {"type": "object", "properties": parameters.get("properties") or {}}
    return Tool(
        name,
        checks.text(f"{where}.description", function.get("description") or ""),
        completed,
        strict=checks.flag(f"{where}.strict", function.get("strict") or False),
        is_open=_is_open(parameters),
    )


def _is_open(parameters: Schema) -> bool:
    """Returns whether a schema asks for other keys, or is that of any object. No schema at all means no arguments."""
    if (other := parameters.get("additionalProperties")) is not None:
        return other is not False
    return "type" in parameters and "properties" not in parameters


def describe_function(where: str, function: Any) -> dict[str, Any]:
    """Returns a definition made of a Python function's name, docstring and annotations."""
    import pydantic  # it is slow to import, and most requests don't need it

    try:
        parameters = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ArgumentError(f"{where} can't be described: {cause} Annotate it with types that JSON has.") from None
    name = getattr(function, "__name__", "")
    return {"name": name, "description": inspect.cleandoc(function.__doc__ or ""), "parameters": parameters}
