"""Defines how the results of a Model's calls are written as JSON, for the server and for its Python client."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pydantic

from llmrun.outputs import Choice, Chunk, Logprob, Reply, Timings, Usage
from llmrun.runtime.info import Info
from llmrun.types.plans import DevicePlan, Plan, Predicted, Quant, Unused


class _Message(pydantic.BaseModel, ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"):
    """Ignores the fields that it doesn't know, so that a client works with a later server."""


class Opening(_Message):
    """Says that the prompt was accepted."""

    prompt_tokens: int
    seed: int


class WholeReply(_Message):
    """Holds a Reply but for its schema and its choices' log probabilities, which the client has already."""

    choices: tuple[Choice, ...]
    usage: Usage
    timings: Timings
    seed: int
    prompt_logprobs: tuple[Logprob, ...]

    @classmethod
    def of(cls, reply: Reply) -> "WholeReply":
        reply = replace(reply, choices=tuple(replace(each, logprobs=()) for each in reply.choices))
        return cls.model_construct(**{name: getattr(reply, name) for name in cls.model_fields})


class StreamEvent(_Message):
    """Is one event of a reply's stream: the opening, then chunks, and last the whole reply. One field is set."""

    opening: Opening | None = None
    chunk: Chunk | None = None
    reply: WholeReply | None = None
    notice: str | None = None  # for the client's log, at any point

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class _PlanParts(_Message):
    devices: tuple[DevicePlan, ...]
    unused: tuple[Unused, ...]
    predicted: Predicted | None
    quants: tuple[Quant, ...]


def plan_from(content: dict[str, Any]) -> Plan:
    """Returns the Plan that `to_dict` wrote. It has no recipe, so it can't be given to `load`."""
    return Plan(**_fields_of(Plan, content) | dict(_PlanParts.model_validate(content)))


def info_from(content: dict[str, Any]) -> Info:
    return replace(Info(**_fields_of(Info, content)), path=Path(content["path"]))


def _fields_of(kind: Any, content: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that a dataclass has fields for, with tuples for lists."""
    known = {each.name: content[each.name] for each in fields(kind) if each.name in content}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}
