"""Defines the messages that a model's lifecycle reads: from callers, its engine thread and background jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmrun.chat.output_parser import Outline
from llmrun.engine.protocol import Command, Event, Ready
from llmrun.errors import Error
from llmrun.runtime.model_spec import LoadHistory, ModelSpec

Sink = Callable[[Event | Outline], None]
"""Takes a call's next event, on the supervisor's thread. It must not block."""


class Rendering(NamedTuple):
    """A request as it is written for one model, with its template and its sampling defaults."""

    command: Command
    outline: Outline | None = None  # how to find the reasoning and the tool calls in the reply


Render = Callable[[ModelSpec], Rendering]
"""Writes a request for a model. One that waits through a reload is written again. It may be slow, and may raise."""


# What a caller can ask for.


@dataclass(frozen=True)
class Submit:
    """Asks the engine for a reply, embeddings or tokens, and loads the model if need be."""

    render: Render
    spec: ModelSpec
    rendering: Rendering  # what `render` made for `spec`


@dataclass(frozen=True)
class LoadModel:
    """Is answered with the engine's Ready, once the model is loaded."""


@dataclass(frozen=True)
class Flush:
    """Forgets the cached prefixes."""

    timeout_s: float


@dataclass(frozen=True)
class Empty:
    """Frees the KV pool and the compute buffers. Is answered with the bytes freed, or with None if none were held."""

    timeout_s: float


@dataclass(frozen=True)
class Unload:
    """Ends the engine, and is answered once its process is gone."""

    timeout_s: float


@dataclass(frozen=True)
class Reload:
    """Puts `candidate` in the place of `base`, and is answered with True once it is loaded.

    If the model is no longer `base` by then, the answer is False, and the caller must derive a new candidate.
    """

    timeout_s: float
    base: ModelSpec
    candidate: ModelSpec
    abort: bool = False


@dataclass(frozen=True)
class PauseGeneration:
    """Holds generation after the present step."""

    mode: str  # "in_place", "retract" or "abort"


@dataclass(frozen=True)
class ResumeGeneration:
    """Ends a pause. It fails, and the pause stays, if the engine can't get its cache's memory back."""


@dataclass(frozen=True)
class GetMemory:
    """Is answered with a DeviceMemory for each device's name, or with None while the model is not loaded."""


@dataclass(frozen=True)
class GetSlots:
    """Is answered with a SlotReport for each running choice, or with None while the model is not loaded."""


@dataclass(frozen=True)
class Barrier:
    """Is answered at once, which tells the caller that its earlier messages have been read."""


@dataclass(frozen=True)
class Close:
    """Fails all that is open and ends the engine for good. Is answered once its process is gone."""

    error: Error | None = None  # for the open requests, in place of the usual one


TimedControl = Flush | Empty | Unload | Reload
"""A control that needs the model to be idle or paused, and waits up to `timeout_s` for that."""

Action = Submit | LoadModel | TimedControl | PauseGeneration | ResumeGeneration | GetMemory | GetSlots | Barrier | Close


@dataclass(frozen=True)
class Call:
    """A caller's action. Its sink gets exactly one last event, unless the call is cancelled first."""

    id: int  # unique, and not negative
    action: Action
    sink: Sink


@dataclass(frozen=True)
class CancelCall:
    """Withdraws a request, a wait for a load, or a control that has not begun. Anything else runs to its end."""

    id: int


@dataclass(frozen=True)
class SetIdleUnload:
    """Sets how long the model stays loaded without requests."""

    seconds: float


@dataclass(frozen=True)
class UnloadWhenIdle:
    """Unloads the model once, as soon as it has no request."""


# What the engine thread reports. A model has one such thread at a time.


@dataclass(frozen=True)
class EngineProcess:
    """Says that an engine process has started, or with None that it is gone and its memory is free."""

    pid: int | None


@dataclass(frozen=True)
class LoadProgress:
    """Gives the share of its weights that a paired worker's device has received."""

    device: str
    share: float


@dataclass(frozen=True)
class EngineReady:
    """Says that the model is loaded."""

    ready: Ready
    history: LoadHistory


@dataclass(frozen=True)
class EngineEvents:
    """Carries the engine's events, each with the id of its request or control."""

    events: Sequence[tuple[int, Event]]


@dataclass(frozen=True)
class EngineCrashed:
    """Says that an engine which was ready has died. The thread goes on to look for the cause."""

    error: Error


@dataclass(frozen=True)
class CrashDiagnosed:
    """Gives the cause of a crash."""

    cause: Error
    lost_worker: bool
    history: LoadHistory


@dataclass(frozen=True)
class LoadFailed:
    """Says that no engine became ready."""

    error: Error
    history: LoadHistory


@dataclass(frozen=True)
class FilesChanged:
    """Says that nothing was loaded, since the model's files are no longer those that its spec was read from."""

    error: Error
    spec: ModelSpec  # of the files that are there now


EngineEnded = CrashDiagnosed | LoadFailed | FilesChanged
"""The last message of an engine thread. Each thread sends exactly one, also when it was told to stop."""

EngineMessage = EngineProcess | LoadProgress | EngineReady | EngineEvents | EngineCrashed | EngineEnded


# What background jobs report.


@dataclass(frozen=True)
class Rendered:
    """Carries requests as they are written for `spec`, or for each the error that the template raised."""

    spec: ModelSpec
    results: Mapping[int, Rendering | Error]


@dataclass(frozen=True)
class AbsentWorkersProbed:
    """Says whether one of the workers that the model needs is back."""

    job_id: int
    has_returned: bool


@dataclass(frozen=True)
class MissingWorkersProbed:
    """Names the workers that answer although the last load did without them."""

    job_id: int
    losses: Mapping[str, int]  # by name, how often each was lost in the last hour


@dataclass(frozen=True)
class Replanned:
    """Gives the workers that a new plan would use, or None if planning failed."""

    job_id: int
    considered: frozenset[str]
    used: frozenset[str] | None


@dataclass(frozen=True)
class Timer:
    """Says only that time has passed."""


JobResult = Rendered | AbsentWorkersProbed | MissingWorkersProbed | Replanned

Message = Call | CancelCall | SetIdleUnload | UnloadWhenIdle | EngineMessage | JobResult | Timer
