"""Sends controls to the engine, and keeps a pause and an emptied cache in force across engines."""

from collections.abc import Sequence

from llmrun.config.units import size
from llmrun.engine.protocol import Answer, Control, EmptyDeviceCache, Event, Pause, Resume
from llmrun.runtime.lifecycle import requests
from llmrun.runtime.lifecycle.effects import Deliver, Log, Send
from llmrun.runtime.lifecycle.messages import Sink
from llmrun.runtime.lifecycle.state import Phase, SentControl, State


def send(state: State, command: Control, sink: Sink | None, is_for_idleness: bool = False) -> int | None:
    """Sends a control and returns its id. Where no engine is ready, the control is answered with None at once."""
    if state.phase is not Phase.READY:
        if sink:
            state.answer(sink)
        return None
    id = state.new_id()
    state.sent_controls[id] = SentControl(command, sink, is_for_idleness)
    state.emit(Send(id, command))
    return id


def pause(state: State, mode: str, sink: Sink) -> None:
    state.pause = Pause(retract=mode == "retract")
    state.resume_id = None
    send(state, state.pause, sink)
    if mode == "abort":
        requests.abort(state)


def resume(state: State, sink: Sink) -> None:
    """Ends the pause once the engine agrees, since it may fail to get its cache's memory back."""
    state.resume_id = send(state, Resume(), sink)
    if state.resume_id is None:
        state.pause = None


def empty_cache(state: State, sink: Sink | None, is_for_idleness: bool = False) -> None:
    """Empties the engine's device cache. An engine that is on its way is emptied as soon as it is ready."""
    state.wants_empty_cache = state.phase is Phase.READY or state.phase.is_starting
    send(state, EmptyDeviceCache(), sink, is_for_idleness)


def note_cache_use(state: State) -> None:
    """Counts the cache's memory as taken again as soon as a request is let in that will take it."""
    if state.wants_empty_cache and not state.pause and any(request.generates for request in state.admitted):
        state.wants_empty_cache = False


def restore(state: State) -> None:
    """Puts a new engine in the condition that the user asked for, before it gets any request."""
    if state.pause:
        send(state, state.pause, None)
    if state.wants_empty_cache:
        send(state, EmptyDeviceCache(), None)


def on_events(state: State, events: Sequence[tuple[int, Event]]) -> None:
    """Passes on the engine's answers to controls."""
    if not state.sent_controls:
        return
    for id, event in events:
        sent = state.sent_controls.pop(id, None)
        if sent is None:
            continue
        if id == state.resume_id:
            state.resume_id = None
            if isinstance(event, Answer):
                state.pause = None
        if isinstance(sent.command, EmptyDeviceCache):
            _on_emptied(state, event, sent.is_for_idleness)
        if sent.sink:
            state.emit(Deliver(sent.sink, event))


def answer_all(state: State) -> None:
    """Answers the controls of an engine that is gone. With its cache gone too, each has got what it asked for."""
    if state.resume_id is not None:
        state.resume_id = None
        state.pause = None
    for sent in state.sent_controls.values():
        if sent.sink:
            state.answer(sent.sink)
    state.sent_controls.clear()


def _on_emptied(state: State, event: Event, is_for_idleness: bool) -> None:
    freed_bytes = event.value if isinstance(event, Answer) else None
    if not isinstance(freed_bytes, int):
        state.wants_empty_cache = False
    elif is_for_idleness:
        state.emit(Log(f"{state.name} was idle, and gave back {size(freed_bytes)}."))
