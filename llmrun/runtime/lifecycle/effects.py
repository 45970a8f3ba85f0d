"""Defines what a model's lifecycle can have its supervisor do. No effect blocks: slow ones run on other threads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from llmrun.chat.output_parser import Outline
from llmrun.engine.protocol import Command, Event
from llmrun.errors import WorkerError
from llmrun.runtime.lifecycle.messages import Render, Sink
from llmrun.runtime.model_spec import LoadHistory, ModelSpec
from llmrun.types.plans import Plan


class Deliver(NamedTuple):
    """Gives a caller its next event."""

    sink: Sink
    event: Event | Outline


@dataclass(frozen=True)
class Send:
    """Sends a command to the engine."""

    id: int
    command: Command


@dataclass(frozen=True)
class StartEngine:
    """Starts an engine thread, which plans, loads and then passes the engine's events on."""

    spec: ModelSpec
    history: LoadHistory
    is_failover: bool  # so it doesn't wait for other models' loads


@dataclass(frozen=True)
class StopEngine:
    """Kills the engine, or gives up its load. Its thread still sends its last message."""


@dataclass(frozen=True)
class Log:
    """Writes a line to the `llmrun` logger."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class RenderRequests:
    """Writes requests for another model. Is answered by Rendered."""

    spec: ModelSpec
    renders: Mapping[int, Render]


@dataclass(frozen=True)
class ProbeAbsentWorkers:
    """Asks the workers that the model can't load without. Is answered by AbsentWorkersProbed."""

    job_id: int
    absent: Mapping[str, WorkerError]


@dataclass(frozen=True)
class ProbeMissingWorkers:
    """Asks the workers that the loaded model does without. Is answered by MissingWorkersProbed."""

    job_id: int
    spec: ModelSpec
    with_present: bool  # the paired ones that were there, whose status is shown, and whose limit may have been raised


@dataclass(frozen=True)
class Replan:
    """Plans the loaded model anew, as if it held no memory. Is answered by Replanned."""

    job_id: int
    spec: ModelSpec
    history: LoadHistory
    plan: Plan
    considered: frozenset[str]  # the workers that have come up


Job = RenderRequests | ProbeAbsentWorkers | ProbeMissingWorkers | Replan

Effect = Deliver | Send | StartEngine | StopEngine | Log | Job
