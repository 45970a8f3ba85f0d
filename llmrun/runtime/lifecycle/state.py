"""Defines all that is known of one model at one moment."""

import copy
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from llmrun.engine.protocol import Answer, Control, EmptyDeviceCache, Failed, Pause, Ready
from llmrun.errors import Error
from llmrun.runtime.lifecycle.effects import Deliver, Effect
from llmrun.runtime.lifecycle.messages import Sink, TimedControl
from llmrun.runtime.lifecycle.request_state import RequestState, Totals
from llmrun.runtime.model_spec import LoadHistory, ModelSpec


class Phase(enum.StrEnum):
    """Says where a model is in its lifecycle. The values are the `state` that `status()` shows."""

    UNLOADED = "unloaded"
    LOADING = "loading"
    READY = "ready"
    RECOVERING = "recovering"  # loading again, after a crash or a lost worker
    WAITING = "waiting"  # for a worker that it can't load without
    STOPPED = "stopped"  # by an error; the next request tries again
    CLOSED = "closed"

    @property
    def is_starting(self) -> bool:
        """Says whether an engine is on its way."""
        return self in (Phase.LOADING, Phase.RECOVERING, Phase.WAITING)


class EngineStatus(enum.Enum):
    """Says whether the model has an engine thread. The next one starts only when the last has ended."""

    ABSENT = enum.auto()
    ALIVE = enum.auto()
    STOPPING = enum.auto()  # whatever it still reports is ignored


class PendingControl(NamedTuple):
    """A control that waits for the model to be idle."""

    action: TimedControl
    sink: Sink
    deadline: float


class SentControl(NamedTuple):
    """A control that the engine has yet to answer."""

    command: Control
    sink: Sink | None  # None where the lifecycle sent it by itself
    is_for_idleness: bool = False


class ActiveReload(NamedTuple):
    """A reload that has ended the old engine."""

    sink: Sink
    was_loaded: bool  # so the old model is loaded again if the candidate fails
    candidate: ModelSpec | None  # None once it has loaded or failed
    error: Error | None = None  # of the candidate's load


@dataclass
class State:
    """One model's state. A state that `transition` has returned is never changed again, so any thread may read it.

    Times are in seconds, on the clock that `transition` is given.
    """

    name: str
    spec: ModelSpec
    history: LoadHistory = field(default_factory=LoadHistory)  # of `spec`
    now: float = 0
    effects: list[Effect] = field(default_factory=list)  # of the transition in progress
    last_id: int = 0  # the lifecycle's own ids, for controls and jobs, count down so that they meet no caller's

    phase: Phase = Phase.UNLOADED
    error: Error | None = None  # that ended the last engine, or keeps the next from starting
    engine: EngineStatus = EngineStatus.ABSENT
    pid: int | None = None  # also while the engine is stopping
    progress: Mapping[str, float] = field(default_factory=dict)  # the share of each paired device's weights
    ready: Ready | None = None  # of the last engine that loaded `spec`, which may be gone
    ready_at: float = 0
    load_waiters: dict[int, Sink] = field(default_factory=dict)
    exit_waiters: tuple[Sink, ...] = ()  # are answered when the engine's process is gone

    # An open request is in exactly one of these three.
    held: dict[int, RequestState] = field(default_factory=dict)  # behind a control, which doesn't wait for it
    queued: dict[int, RequestState] = field(default_factory=dict)  # for an engine
    running: dict[int, RequestState] = field(default_factory=dict)  # sent to the engine
    rendering_for: ModelSpec | None = None  # the model that queued requests are being written for anew
    last_used: float = 0
    totals: Totals = field(default_factory=Totals)

    pending_controls: dict[int, PendingControl] = field(default_factory=dict)
    sent_controls: dict[int, SentControl] = field(default_factory=dict)
    pause: Pause | None = None
    resume_id: int | None = None  # of the sent control whose answer ends the pause
    wants_empty_cache: bool = False  # until a request takes the memory back; it outlasts a failover
    reload: ActiveReload | None = None

    idle_empty_s: float = math.inf
    idle_unload_s: float = math.inf
    emptied_for_idleness_at: float = -math.inf
    unloads_when_idle: bool = False

    recoveries: int = 0
    failover_cause: Error | None = None  # of the last recovery
    crashed_ids: tuple[int, ...] = ()  # of the requests that were running at the last crash
    quick_crashes: int = 0  # of engines in a row that died soon, and without finishing a reply
    worker_waits: int = 0  # in this load
    wait_deadline: float = 0
    file_changes: int = 0  # in this load

    job_id: int | None = None  # of the probe or replan whose result is awaited
    probed_at: float = 0
    present_probed_at: float = 0
    up_since: Mapping[str, float] = field(default_factory=dict)  # the workers that the loaded model does without
    considered: frozenset[str] = frozenset()  # those of them that a new plan had no use for

    @property
    def admitted(self) -> list[RequestState]:
        """Returns the requests that no control holds back."""
        return [*self.queued.values(), *self.running.values()]

    @property
    def request_count(self) -> int:
        return len(self.held) + len(self.queued) + len(self.running)

    @property
    def needed_tokens(self) -> int:
        """Returns the shortest context in which every open request can finish."""
        return max((request.needed_tokens for request in (*self.held.values(), *self.admitted)), default=0)

    @property
    def is_emptied(self) -> bool:
        """Says whether the model holds no KV pool, and will take none until a request needs it."""
        is_emptying = any(isinstance(sent.command, EmptyDeviceCache) for sent in self.sent_controls.values())
        return self.wants_empty_cache and not is_emptying

    def copy_at(self, now: float) -> "State":
        """Returns a copy that can be changed without changing this one."""
        state = copy.copy(self)
        state.now = now
        state.effects = []
        state.load_waiters = self.load_waiters.copy()
        state.held = self.held.copy()
        state.queued = self.queued.copy()
        state.running = self.running.copy()
        state.pending_controls = self.pending_controls.copy()
        state.sent_controls = self.sent_controls.copy()
        return state

    def enter(self, phase: Phase, error: Error | None = None) -> None:
        """Changes the phase, and forgets what probes found in the last one."""
        self.phase = phase
        self.error = error
        self.progress = {}
        self.job_id = None
        self.probed_at = self.now
        self.up_since = {}
        self.considered = frozenset()

    def new_id(self) -> int:
        self.last_id -= 1
        return self.last_id

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def answer(self, sink: Sink, value: object = None) -> None:
        self.emit(Deliver(sink, Answer(value)))

    def fail(self, sink: Sink, error: Error) -> None:
        self.emit(Deliver(sink, Failed(error)))
