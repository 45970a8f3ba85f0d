"""Moves requests from held to queued to running, and passes the engine's events on to their callers."""

from collections.abc import Iterable, Sequence

from llmrun.engine.protocol import Accepted, Answer, Cancel, Embed, Event, Failed, Generate, Pooled, Step
from llmrun.errors import EngineError, Error
from llmrun.runtime.lifecycle import crash_isolation
from llmrun.runtime.lifecycle.effects import Deliver, RenderRequests, Send
from llmrun.runtime.lifecycle.messages import Rendered, Sink, Submit
from llmrun.runtime.lifecycle.request_state import CANCELLED, DrawnTokens, RequestState
from llmrun.runtime.lifecycle.state import Phase, State


def submit(state: State, id: int, action: Submit, sink: Sink) -> None:
    """Opens a request. One that runs the model starts as held, until `admit` lets it in."""
    command, outline = action.rendering
    choices = command.sampling.n if isinstance(command, Generate) else 0
    generates = isinstance(command, Generate | Embed)
    request = RequestState(sink, action.render, action.spec, command, generates, state.now, (DrawnTokens(),) * choices)
    if outline:
        state.emit(Deliver(sink, outline))
    if generates:
        state.held[id] = request
    else:
        state.queued[id] = request


def admit(state: State) -> None:
    """Queues the held requests, unless a control waits or a reload runs. A busy model would else never be idle."""
    if state.held and not (state.pending_controls or state.reload):
        state.queued.update(state.held)
        state.held.clear()


def dispatch(state: State) -> None:
    """Sends the queued requests to an engine that is ready, in order, once all are written for its model."""
    if state.phase is not Phase.READY or not state.queued or state.rendering_for is state.spec:
        return
    _fail_foreign_tokens(state)
    # A reply that has begun meets another model only if its caller paused it and reloaded. It keeps its prompt.
    outdated = {
        id: request.render
        for id, request in state.queued.items()
        if request.spec is not state.spec and not request.has_begun
    }
    if outdated:
        state.rendering_for = state.spec
        state.emit(RenderRequests(state.spec, outdated))
        return
    suspect = crash_isolation.suspect(state)
    for id, request in list(state.queued.items()):
        if suspect in (None, id):
            del state.queued[id]
            state.running[id] = request._replace(spec=state.spec, is_replayed=request.has_begun)
            state.emit(Send(id, request.command_to_send()))


def on_rendered(state: State, message: Rendered) -> None:
    """Takes each request's new command, unless the request has ended or the model has changed again."""
    if message.spec is not state.spec:
        return
    state.rendering_for = None
    for id, result in message.results.items():
        request = state.queued.get(id)
        if request is None:
            continue
        if isinstance(result, Error):
            fail(state, [id], result)
            continue
        state.queued[id] = request._replace(command=result.command, spec=message.spec)
        if result.outline:
            state.emit(Deliver(request.sink, result.outline))


def on_events(state: State, events: Sequence[tuple[int, Event]]) -> None:
    """Passes on the events of running requests. Those of cancelled ones are dropped."""
    new_tokens = 0
    for id, event in events:
        request = state.running.get(id)
        if request is None:
            continue
        if isinstance(event, Step):
            if event.token is not None:
                new_tokens += 1
            _on_step(state, id, request, event)
        elif isinstance(event, Accepted):
            _on_accepted(state, id, request, event)
        else:
            if isinstance(event, Answer) and isinstance(event.value, Pooled):
                state.totals = state.totals.plus_pooled(event.value)
            state.emit(Deliver(request.sink, event))
            _remove(state, id)
    state.totals = state.totals.plus_tokens(new_tokens)


def requeue(state: State) -> None:
    """Queues the running requests for the next engine, in the order of their arrival."""
    state.queued = dict(sorted((state.running | state.queued).items()))
    state.running = {}


def cancel(state: State, id: int) -> RequestState | None:
    """Ends a request without a word to its caller, and returns it if it was open."""
    if id in state.running:
        state.emit(Send(id, Cancel()))
    return _remove(state, id)


def fail(state: State, ids: Iterable[int], error: Error) -> None:
    """Ends requests with an error."""
    for id in list(ids):
        if request := cancel(state, id):
            state.fail(request.sink, error)


def abort(state: State) -> None:
    """Ends every request that runs the model. A reply keeps what it has, and finishes as "cancelled"."""
    for id, request in (state.running | state.queued | state.held).items():
        if not request.generates:
            continue
        cancel(state, id)
        if isinstance(request.command, Embed):
            state.emit(Deliver(request.sink, Failed(EngineError("The request was aborted. Send it again."))))
        elif request.prompt_tokens is None:
            state.emit(Deliver(request.sink, Accepted(0)))
        for index, choice in enumerate(request.choices):
            if choice is not None:
                state.emit(Deliver(request.sink, Step(index, None, "", (), CANCELLED)))


def _fail_foreign_tokens(state: State) -> None:
    foreign = [
        id
        for id, request in state.queued.items()
        if request.spec is not state.spec and request.has_token_ids and not state.spec.has_tokens_of(request.spec)
    ]
    if foreign:
        fail(state, foreign, EngineError("The model was replaced by one with other token ids. Send the request again."))


def _on_step(state: State, id: int, request: RequestState, step: Step) -> None:
    request = request.after(step, state.now)
    state.running[id] = request
    state.emit(Deliver(request.sink, request.with_whole_timings(step, state.now)))
    if step.finish:
        state.totals = state.totals.plus_reply(step.finish, request.prompt_tokens or 0)
        state.quick_crashes = 0
        if all(choice is None for choice in request.choices):
            _remove(state, id)


def _on_accepted(state: State, id: int, request: RequestState, accepted: Accepted) -> None:
    """Tells the caller of the prompt's length, and again only if a new template has changed it."""
    if request.prompt_tokens != accepted.prompt_tokens and not request.has_begun:
        state.emit(Deliver(request.sink, accepted))
    state.running[id] = request._replace(prompt_tokens=accepted.prompt_tokens)


def _remove(state: State, id: int) -> RequestState | None:
    request = state.running.pop(id, None) or state.queued.pop(id, None) or state.held.pop(id, None)
    if request:
        state.last_used = state.now
    return request
