"""Defines `transition`, the only function that changes a model's state."""

import math
from typing import assert_never

from llmrun.engine.protocol import ReportMemory, ReportSlots
from llmrun.errors import EngineError
from llmrun.runtime.lifecycle import (
    engine_controls,
    failover,
    idle,
    loads,
    pending_controls,
    rebalance,
    reload,
    requests,
)
from llmrun.runtime.lifecycle import messages as m
from llmrun.runtime.lifecycle.effects import Effect
from llmrun.runtime.lifecycle.state import EngineStatus, Phase, State
from llmrun.runtime.model_spec import ModelSpec

CLOSED_MESSAGE = "This model has been closed. Load it again."


def initial_state(name: str, spec: ModelSpec) -> State:
    options = spec.options
    return State(
        name,
        spec,
        idle_empty_s=math.inf if options.idle_empty is None else options.idle_empty,
        idle_unload_s=math.inf if options.idle_unload is None else options.idle_unload,
    )


def transition(state: State, message: m.Message, now: float) -> tuple[State, list[Effect]]:
    """Returns the next state, and the effects to carry out in order. The given state is left as it is."""
    state = state.copy_at(now)
    _read(state, message)
    _advance(state)
    effects = state.effects
    state.effects = []
    return state, effects


def next_deadline(state: State) -> float:
    """Returns the time at which the state needs a Timer, unless another message comes first. It may be infinite."""
    return min(
        pending_controls.next_deadline(state),
        failover.next_deadline(state),
        idle.next_deadline(state),
        rebalance.next_deadline(state),
    )


def _advance(state: State) -> None:
    """Does all that the state and the time now allow. Each line may clear the way for those below it."""
    failover.expire_wait(state)
    reload.finish(state)
    loads.answer_waiters(state)
    requests.dispatch(state)
    pending_controls.run_or_expire(state)
    requests.admit(state)
    engine_controls.note_cache_use(state)
    requests.dispatch(state)
    idle.act(state)
    loads.answer_waiters(state)
    loads.begin_if_wanted(state)
    loads.start_engine(state)
    failover.probe(state)
    rebalance.probe(state)


def _read(state: State, message: m.Message) -> None:
    if isinstance(message, m.EngineMessage):
        _read_engine_message(state, message)
    elif isinstance(message, m.JobResult):
        _read_job_result(state, message)
    elif isinstance(message, m.Call):
        _read_call(state, message)
    elif isinstance(message, m.CancelCall):
        requests.cancel(state, message.id)
        state.pending_controls.pop(message.id, None)
        state.load_waiters.pop(message.id, None)
    elif isinstance(message, m.SetIdleUnload):
        state.idle_unload_s = message.seconds
    elif isinstance(message, m.UnloadWhenIdle):
        state.unloads_when_idle = state.phase is not Phase.CLOSED
    elif not isinstance(message, m.Timer):
        assert_never(message)


def _read_call(state: State, call: m.Call) -> None:
    match call.action:
        case m.Barrier():
            state.answer(call.sink)
        case m.Close(error):
            loads.close(state, error, call.sink)
        case _ if state.phase is Phase.CLOSED:
            state.fail(call.sink, EngineError(CLOSED_MESSAGE))
        case m.Submit() as submit:
            requests.submit(state, call.id, submit, call.sink)
        case m.LoadModel():
            state.load_waiters[call.id] = call.sink
        case m.Flush() | m.Empty() | m.Unload() | m.Reload() as control:
            pending_controls.submit(state, call.id, control, call.sink)
        case m.PauseGeneration(mode):
            engine_controls.pause(state, mode, call.sink)
        case m.ResumeGeneration():
            engine_controls.resume(state, call.sink)
        case m.GetMemory():
            engine_controls.send(state, ReportMemory(), call.sink)
        case m.GetSlots():
            engine_controls.send(state, ReportSlots(), call.sink)
        case unknown:
            assert_never(unknown)


def _read_engine_message(state: State, message: m.EngineMessage) -> None:
    is_wanted = state.engine is EngineStatus.ALIVE
    if isinstance(message, m.EngineEnded):
        state.engine = EngineStatus.ABSENT
    match message:
        case m.EngineProcess(pid):
            state.pid = pid
            state.progress = {}
        case _ if not is_wanted:
            pass
        case m.EngineEvents(events):
            requests.on_events(state, events)
            engine_controls.on_events(state, events)
        case m.LoadProgress(device, share):
            if state.phase.is_starting and state.pid is not None:
                state.progress = {**state.progress, device: share}
        case m.EngineReady():
            reload.on_ready(state)
            loads.on_ready(state, message)
        case m.EngineCrashed():
            failover.on_crash(state, message)
        case m.CrashDiagnosed():
            failover.on_diagnosed(state, message)
        case m.LoadFailed() if state.reload and state.reload.candidate:
            reload.on_candidate_failed(state, state.reload, message.error)
        case m.LoadFailed():
            failover.on_load_failed(state, message)
        case m.FilesChanged():
            reload.on_files_changed(state, message)
        case unknown:
            assert_never(unknown)


def _read_job_result(state: State, message: m.JobResult) -> None:
    if isinstance(message, m.Rendered):
        requests.on_rendered(state, message)
        return
    if message.job_id != state.job_id:  # the phase has changed since it was started
        return
    state.job_id = None
    state.probed_at = state.now
    match message:
        case m.AbsentWorkersProbed():
            failover.on_probed(state, message)
        case m.MissingWorkersProbed():
            rebalance.on_probed(state, message)
        case m.Replanned():
            rebalance.on_replanned(state, message)
