"""Decides when a flush, an emptying, an unload or a reload may run.

Each waits for the requests that came before it, up to its timeout, and holds later ones back. It makes no difference
whether those requests are running or wait for an engine, so a control means the same in every phase.
"""

import math

from llmrun.engine.protocol import FlushCache
from llmrun.errors import BusyError
from llmrun.runtime.lifecycle import engine_controls, loads, reload, requests
from llmrun.runtime.lifecycle.messages import Empty, Flush, Reload, Sink, TimedControl, Unload
from llmrun.runtime.lifecycle.state import EngineStatus, PendingControl, Phase, State


def submit(state: State, id: int, action: TimedControl, sink: Sink) -> None:
    if isinstance(action, Reload) and action.abort:
        requests.abort(state)
    state.pending_controls[id] = PendingControl(action, sink, state.now + action.timeout_s)


def run_or_expire(state: State) -> None:
    """Runs the controls that nothing keeps waiting, in order, and refuses those whose time is up."""
    for id, control in list(state.pending_controls.items()):
        obstacle = _obstacle(state, control.action)
        if obstacle is None:
            del state.pending_controls[id]
            _run(state, control)
            run_or_expire(state)  # an unload may have cleared the way for an earlier one
            return
        if state.now >= control.deadline:
            del state.pending_controls[id]
            state.fail(control.sink, BusyError(f"{state.name} {obstacle}"))


def next_deadline(state: State) -> float:
    return min((control.deadline for control in state.pending_controls.values()), default=math.inf)


def _obstacle(state: State, action: TimedControl) -> str | None:
    """Returns why a control can't run now, as the rest of a sentence about the model, or None if it can."""
    count = sum(request.generates for request in state.admitted)
    if count and not _is_paused_enough(state, action):
        noun = "request" if count == 1 else "requests"
        timeout = "longer timeout" if action.timeout_s > 0 else "timeout"
        pause = 'pause it first in the mode "retract"' if isinstance(action, Flush) else "pause it first"
        return f"is busy with {count} {noun}. Try again later, give a {timeout}, or {pause}."
    if isinstance(action, Unload | Reload):
        # Ending a load that a caller waits for would only start it again.
        is_awaited = state.load_waiters or any(not request.generates for request in state.queued.values())
        if state.reload or (is_awaited and state.phase.is_starting):
            return "is still loading. Try again when it is ready."
    return None


def _is_paused_enough(state: State, action: TimedControl) -> bool:
    """Says whether a pause lets a control run beside open requests. Those paused in place still need their KV."""
    if state.pause is None or state.resume_id is not None:
        return False
    has_no_engine = state.phase in (Phase.UNLOADED, Phase.STOPPED)
    return state.pause.retract or has_no_engine or not isinstance(action, Flush)


def _run(state: State, control: PendingControl) -> None:
    match control.action:
        case Flush() if state.engine is EngineStatus.STOPPING:  # it may yet write to the disk cache
            state.exit_waiters += (control.sink,)
        case Flush():
            engine_controls.send(state, FlushCache(), control.sink)
        case Empty():
            engine_controls.empty_cache(state, control.sink)
        case Unload():
            loads.unload(state, control.sink)
        case Reload() as action:
            reload.begin(state, action, control.sink)
