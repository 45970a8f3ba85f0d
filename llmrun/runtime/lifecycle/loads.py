"""Starts and ends a model's engines. There is at most one at a time, so that two never compete for memory."""

from llmrun.errors import EngineError, Error
from llmrun.runtime.lifecycle import engine_controls, requests
from llmrun.runtime.lifecycle.effects import Log, StartEngine, StopEngine
from llmrun.runtime.lifecycle.messages import EngineReady, Sink
from llmrun.runtime.lifecycle.state import EngineStatus, Phase, State
from llmrun.runtime.model_spec import LoadHistory


def begin(state: State) -> None:
    """Ends the present engine or load, if there is one, and begins a new load."""
    unload(state)
    state.enter(Phase.LOADING)


def begin_if_wanted(state: State) -> None:
    """Loads a model that a caller waits for. Paused requests are no reason to load."""
    if state.phase not in (Phase.UNLOADED, Phase.STOPPED):
        return
    can_run = any(not (request.generates and state.pause) for request in state.queued.values())
    if can_run or state.load_waiters:
        begin(state)


def start_engine(state: State) -> None:
    """Starts the engine thread of a load, once the last one has ended."""
    if state.engine is not EngineStatus.ABSENT or state.phase not in (Phase.LOADING, Phase.RECOVERING):
        return
    state.engine = EngineStatus.ALIVE
    is_failover = state.phase is Phase.RECOVERING
    if state.reload and state.reload.candidate:
        state.emit(StartEngine(state.reload.candidate, LoadHistory(), is_failover))
    else:
        state.emit(StartEngine(state.spec, state.history, is_failover))


def on_ready(state: State, message: EngineReady) -> None:
    has_recovered = state.phase is Phase.RECOVERING
    state.enter(Phase.READY)
    state.ready = message.ready
    state.history = message.history
    state.ready_at = state.now
    state.last_used = state.now
    state.worker_waits = 0
    state.file_changes = 0
    state.emit(Log(f"{state.name} is ready. {message.ready.plan}.", is_warning=has_recovered))
    engine_controls.restore(state)


def answer_waiters(state: State) -> None:
    """Answers those who wait for the model to be loaded, or for its process to be gone."""
    if state.load_waiters and state.phase is Phase.READY:
        for sink in state.load_waiters.values():
            state.answer(sink, state.ready)
        state.load_waiters.clear()
    if state.exit_waiters and state.pid is None:
        for sink in state.exit_waiters:
            state.answer(sink)
        state.exit_waiters = ()


def take_work_back(state: State) -> None:
    """Takes the requests and controls back from an engine that has died, or is about to."""
    requests.requeue(state)
    engine_controls.answer_all(state)


def unload(state: State, sink: Sink | None = None) -> None:
    """Ends the engine, its load, or the wait for a worker. Open requests stay open, and go on in the next engine."""
    if state.engine is EngineStatus.ALIVE:
        state.engine = EngineStatus.STOPPING
        state.emit(StopEngine())
    take_work_back(state)
    state.enter(Phase.UNLOADED)
    state.wants_empty_cache = False
    state.worker_waits = 0
    state.file_changes = 0
    if sink:
        state.exit_waiters += (sink,)


def give_up(state: State, error: Error) -> None:
    """Stops the model, and fails those who waited for it. Held requests stay open, and try another load."""
    if state.request_count or state.ready:  # else only the first load's caller is there, who hears of it anyway
        reason = str(error).removeprefix(f"{state.name} ")
        state.emit(Log(f"{state.name}: {reason}"))
    unload(state)
    state.enter(Phase.STOPPED, error)
    requests.fail(state, state.queued, error)
    _fail_load_waiters(state, error)


def close(state: State, error: Error | None, sink: Sink) -> None:
    """Fails every open call, and ends the engine for good."""
    unfinished = error or EngineError("The model was closed before this request had finished.")
    unloaded = error or EngineError("The model was closed while it was loading.")
    for pending in state.pending_controls.values():
        state.fail(pending.sink, unfinished)
    for sent in state.sent_controls.values():
        if sent.sink:
            state.fail(sent.sink, unfinished)
    state.pending_controls.clear()
    state.sent_controls.clear()
    state.unloads_when_idle = False
    if state.reload:
        state.fail(state.reload.sink, unloaded)
        state.reload = None
    unload(state, sink)
    state.enter(Phase.CLOSED)
    requests.fail(state, [*state.queued, *state.held], unfinished)
    _fail_load_waiters(state, unloaded)


def _fail_load_waiters(state: State, error: Error) -> None:
    for sink in state.load_waiters.values():
        state.fail(sink, error)
    state.load_waiters.clear()
