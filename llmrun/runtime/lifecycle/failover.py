"""Brings a model back after its engine has died or a worker has gone, and waits for a worker that it needs."""

import math

from llmrun.errors import AbsentWorkerError, EngineError, FullWorkerError, HandOverError
from llmrun.runtime.lifecycle import crash_isolation, loads, requests
from llmrun.runtime.lifecycle.effects import Log, ProbeAbsentWorkers
from llmrun.runtime.lifecycle.messages import AbsentWorkersProbed, CrashDiagnosed, EngineCrashed, LoadFailed
from llmrun.runtime.lifecycle.state import Phase, State

DEFAULT_WORKER_WAIT_S = 60.0

_WAITING_PROBE_S = 0.5
_STOPPED_PROBE_S = 3.0
_MOST_FULL_WAITS = 3  # in one load, for a worker that comes back and goes again

# A model without requests is given up after this many engines in a row have died within this time.
_MOST_QUICK_CRASHES = 3
_QUICK_CRASH_S = 60


def on_crash(state: State, message: EngineCrashed) -> None:
    """Queues the open requests for the next engine, which starts once the cause is known."""
    if state.now - state.ready_at > _QUICK_CRASH_S:
        state.quick_crashes = 0
    if not isinstance(message.error, HandOverError):
        state.quick_crashes += 1
    if not state.request_count and state.quick_crashes >= _MOST_QUICK_CRASHES:
        loads.give_up(state, message.error)
        return
    state.recoveries += 1
    state.crashed_ids = tuple(state.running)
    loads.take_work_back(state)
    state.enter(Phase.RECOVERING, message.error)


def on_diagnosed(state: State, message: CrashDiagnosed) -> None:
    """Reports the cause of a crash, and gives up a request that keeps causing them."""
    state.error = message.cause
    state.failover_cause = message.cause
    state.history = message.history
    state.emit(Log(f"{message.cause}\nLoading {state.name} again. Open requests will go on.", is_warning=True))
    if isinstance(message.cause, HandOverError):
        return
    guilty = crash_isolation.count_crash(state, message.lost_worker)
    if guilty is not None:
        times = crash_isolation.crashes_allowed(message.lost_worker)
        text = f"This request ended the engine {times} times in a row, so it is given up. {message.cause}"
        requests.fail(state, [guilty], EngineError(text))


def on_load_failed(state: State, message: LoadFailed) -> None:
    """Waits for a worker if the model is known to fit with it, and otherwise stops the model."""
    state.history = message.history
    error = message.error
    wait_s = _worker_wait_s(state)
    if not (isinstance(error, AbsentWorkerError) and state.history.has_planned and wait_s):
        loads.give_up(state, error)
        return
    state.enter(Phase.WAITING, error)
    state.worker_waits += 1
    if state.worker_waits <= _MOST_FULL_WAITS:
        state.wait_deadline = state.now + wait_s
        names = awaited(error)
        text = f"{state.name} doesn't fit without {names}, and waits for up to {wait_s:g} seconds."
        state.emit(Log(text, is_warning=True))


def awaited(error: AbsentWorkerError) -> str:
    """Returns what a model waits for, such as "attic or more room on desk"."""
    causes = error.absent.items()
    return " or ".join(f"more room on {name}" if isinstance(cause, FullWorkerError) else name for name, cause in causes)


def expire_wait(state: State) -> None:
    """Stops a model whose worker has not come back in time."""
    error = state.error
    if state.phase is Phase.WAITING and state.now >= state.wait_deadline and isinstance(error, AbsentWorkerError):
        names = awaited(error)
        waited = f"{state.name} waited {_worker_wait_s(state):g} seconds for {names} (--worker-wait)."
        is_running = all(isinstance(each, FullWorkerError | HandOverError) for each in error.absent.values())
        advice = "" if is_running else " Start it again."
        loads.give_up(state, AbsentWorkerError(f"{waited}{advice} {error}", error.absent))


def probe(state: State) -> None:
    """Asks for the absent workers if that is due. A stopped model keeps asking, so that it recovers by itself."""
    if state.now >= _probe_at(state) and isinstance(state.error, AbsentWorkerError):
        state.job_id = state.new_id()
        state.emit(ProbeAbsentWorkers(state.job_id, state.error.absent))


def on_probed(state: State, message: AbsentWorkersProbed) -> None:
    if not message.has_returned:
        return
    if state.phase is Phase.WAITING:
        state.enter(Phase.RECOVERING, state.error)
    else:
        loads.begin(state)


def next_deadline(state: State) -> float:
    wait_deadline = state.wait_deadline if state.phase is Phase.WAITING else math.inf
    return min(wait_deadline, _probe_at(state))


def _probe_at(state: State) -> float:
    if state.job_id is not None or not (isinstance(state.error, AbsentWorkerError) and state.history.has_planned):
        return math.inf
    interval_s = {Phase.WAITING: _WAITING_PROBE_S, Phase.STOPPED: _STOPPED_PROBE_S}.get(state.phase, math.inf)
    return state.probed_at + interval_s


def _worker_wait_s(state: State) -> float:
    wait_s = state.spec.options.worker_wait
    return DEFAULT_WORKER_WAIT_S if wait_s is None else wait_s
