"""Finds the request that keeps crashing the engine, so that it fails alone.

Each crash counts against the requests that were running. One with two crashes since its last token is a suspect, and
is sent alone until it makes a token or ends. If it crashes the engine alone too, it is given up.
"""

from llmrun.runtime.lifecycle.state import State

_SUSPECT_CRASHES = 2
_GUILTY_CRASHES = 3
_LOST_WORKER_WEIGHT = 0.5  # a worker mostly goes for reasons of its own, but a request may have crashed it too


def suspect(state: State) -> int | None:
    """Returns the id of the request that must run alone, if there is one."""
    requests = state.running | state.queued
    return min((id for id, request in requests.items() if request.crashes >= _SUSPECT_CRASHES), default=None)


def count_crash(state: State, lost_worker: bool) -> int | None:
    """Counts a crash against the requests that were running, and returns the id of the one to give up, if any."""
    weight = _weight(lost_worker)
    for id in state.crashed_ids:
        if request := state.queued.get(id):
            state.queued[id] = request._replace(crashes=request.crashes + weight)
    if len(state.crashed_ids) != 1:
        return None
    (id,) = state.crashed_ids
    request = state.queued.get(id)
    return id if request and request.crashes >= _GUILTY_CRASHES else None


def crashes_allowed(lost_worker: bool) -> int:
    """Returns after how many crashes of one kind a request is given up."""
    return round(_GUILTY_CRASHES / _weight(lost_worker))


def _weight(lost_worker: bool) -> float:
    return _LOST_WORKER_WEIGHT if lost_worker else 1
