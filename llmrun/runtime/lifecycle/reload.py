"""Replaces a model's weights, on request or because its files have changed.

New weights always get a new engine, so no old KV can meet them. The candidate of a reload becomes the model's spec only
once it has loaded, so a reload that fails costs no request its answer.
"""

from llmrun.errors import BusyError, Error, ModelError
from llmrun.runtime.lifecycle import loads, requests
from llmrun.runtime.lifecycle.effects import Log
from llmrun.runtime.lifecycle.messages import FilesChanged, Reload, Sink
from llmrun.runtime.lifecycle.state import ActiveReload, Phase, State
from llmrun.runtime.model_spec import LoadHistory

_MOST_FILE_CHANGES = 3  # in one load; a file that is still being written changes all the time


def begin(state: State, action: Reload, sink: Sink) -> None:
    """Ends the old engine and loads the candidate. The model must be idle or paused."""
    if action.base is not state.spec:
        state.answer(sink, False)
        return
    has_paused_replies = any(request.has_begun for request in state.admitted)
    if has_paused_replies and not action.candidate.has_tokens_of(state.spec):
        message = "Paused replies can't go on in a model with another vocabulary. Resume them first, or abort them."
        state.fail(sink, BusyError(message))
        return
    was_loaded = state.phase is Phase.READY or state.phase.is_starting
    loads.begin(state)
    state.reload = ActiveReload(sink, was_loaded, action.candidate)


def on_ready(state: State) -> None:
    """Makes a candidate that has loaded the model's spec."""
    if state.reload and state.reload.candidate:
        state.spec = state.reload.candidate
        state.reload = state.reload._replace(candidate=None)


def on_candidate_failed(state: State, reload: ActiveReload, error: Error) -> None:
    """Goes back to the old model, and loads it again if it was loaded."""
    state.reload = reload._replace(candidate=None, error=error)
    if reload.was_loaded:
        loads.begin(state)
    else:
        loads.unload(state)


def finish(state: State) -> None:
    """Answers a reload when its load has ended. After a failure, that is the load of the old model."""
    reload = state.reload
    if reload is None or state.phase is Phase.LOADING:
        return
    state.reload = None
    if reload.error is None:
        state.answer(reload.sink, True)
    elif state.phase is Phase.STOPPED:
        both = f"{reload.error}\nThe previous model can't be loaded again either. {state.error}"
        state.fail(reload.sink, ModelError(both))
    else:
        state.fail(reload.sink, reload.error)


def on_files_changed(state: State, message: FilesChanged) -> None:
    """Loads the files that are there now, as a whole new model. Replies that began on the old ones fail."""
    state.file_changes += 1
    keeps_changing = state.file_changes > _MOST_FILE_CHANGES
    reload = state.reload
    if reload and reload.candidate:
        if keeps_changing:
            on_candidate_failed(state, reload, message.error)
        else:
            state.reload = reload._replace(candidate=message.spec)
        return
    if keeps_changing:
        loads.give_up(state, message.error)
        return
    state.emit(Log(f"{message.error} Loading {state.name} from what is there now.", is_warning=True))
    begun = [id for id, request in state.queued.items() if request.has_begun]
    advice = "This reply began on the old weights, and can't go on with others. Send the request again."
    requests.fail(state, begun, ModelError(f"{message.error} {advice}"))
    state.spec = message.spec
    state.history = LoadHistory()
    state.ready = None
