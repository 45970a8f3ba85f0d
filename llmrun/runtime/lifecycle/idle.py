"""Empties and unloads a model that has had no request for a while."""

import math

from llmrun.runtime.lifecycle import engine_controls, loads
from llmrun.runtime.lifecycle.effects import Log
from llmrun.runtime.lifecycle.state import Phase, State

_LEAST_IDLE_S = 0.05  # so that even with a setting of 0, a program's calls in a row share one load


def act(state: State) -> None:
    """Empties or unloads the model if that is due."""
    if state.unloads_when_idle and not (state.request_count or state.load_waiters or state.reload):
        state.unloads_when_idle = False
        loads.unload(state)
    if state.now >= _unload_at(state):
        loads.unload(state)
        state.emit(Log(f"{state.name} was idle, and is unloaded."))
    elif state.now >= _empty_at(state):
        state.emptied_for_idleness_at = state.now
        engine_controls.empty_cache(state, None, is_for_idleness=True)


def next_deadline(state: State) -> float:
    return min(_unload_at(state), _empty_at(state))


def _unload_at(state: State) -> float:
    return _after_idling(state, state.idle_unload_s)


def _empty_at(state: State) -> float:
    has_tried = state.emptied_for_idleness_at > state.last_used
    if state.wants_empty_cache or has_tried:
        return math.inf
    return _after_idling(state, state.idle_empty_s)


def _after_idling(state: State, seconds: float) -> float:
    if state.phase is not Phase.READY or state.request_count:
        return math.inf
    return state.last_used + max(seconds, _LEAST_IDLE_S)
