"""Moves a loaded model to a better plan when a worker has come back, or has come up."""

import math

from llmrun.runtime.lifecycle import loads
from llmrun.runtime.lifecycle.effects import Log, ProbeMissingWorkers, Replan
from llmrun.runtime.lifecycle.messages import MissingWorkersProbed, Replanned
from llmrun.runtime.lifecycle.state import Phase, State

PROBE_S = 3.0
IDLE_S = 5.0
# How long a worker must stay up before the model moves to it. This doubles with each further loss in an hour.
STEADY_S = 6.0

_LONGEST_STEADY_S = 600.0
_MOST_DOUBLINGS = 16
_PRESENT_PROBE_S = 15.0


def probe(state: State) -> None:
    """Asks for the workers that the model does without, if that is due."""
    if state.now < next_deadline(state) or state.ready is None:
        return
    with_present = state.now - state.present_probed_at > _PRESENT_PROBE_S
    if with_present:
        state.present_probed_at = state.now
    state.job_id = state.new_id()
    state.emit(ProbeMissingWorkers(state.job_id, state.spec, with_present))


def on_probed(state: State, message: MissingWorkersProbed) -> None:
    """Plans anew if the model is idle, and a worker that no plan has considered has answered for long enough."""
    state.up_since = {name: state.up_since.get(name, state.now) for name in message.losses}
    state.considered = state.considered.intersection(message.losses)
    steady = frozenset(
        name for name, losses in message.losses.items() if state.now - state.up_since[name] >= _steady_s(losses)
    )
    new = steady - state.considered
    if new and state.ready and _is_idle(state):
        state.job_id = state.new_id()
        state.emit(Replan(state.job_id, state.spec, state.history, state.ready.plan, new))


def on_replanned(state: State, message: Replanned) -> None:
    """Moves the model if the new plan uses a new worker, which it does only to save time or to obey the user."""
    if message.used is None:
        return
    gained = message.considered & message.used
    if not gained:
        state.considered |= message.considered
    elif _is_idle(state):
        names = " and ".join(sorted(gained))
        state.emit(Log(f"{names} can be used now, so {state.name} moves.", is_warning=True))
        loads.begin(state)


def next_deadline(state: State) -> float:
    if state.phase is not Phase.READY or state.job_id is not None:
        return math.inf
    return state.probed_at + PROBE_S


def _steady_s(losses: int) -> float:
    doublings = min(max(0, losses - 1), _MOST_DOUBLINGS)
    return min(_LONGEST_STEADY_S, STEADY_S * 2.0**doublings)


def _is_idle(state: State) -> bool:
    """Says whether no request has run for IDLE_S.

    A paused or emptied model doesn't count, since moving it would take back memory that its owner freed.
    """
    if state.request_count or state.pause or state.wants_empty_cache:
        return False
    return state.now - state.last_used >= IDLE_S
