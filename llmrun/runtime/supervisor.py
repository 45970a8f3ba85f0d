"""Owns a model's state: one thread reads one queue, runs the lifecycle's state machine, and carries out its effects."""

import contextlib
import copy
import itertools
import logging
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from llmrun.chat.output_parser import Outline
from llmrun.cluster.client.registry import WorkerRegistry
from llmrun.engine.protocol import Answer, Event, Failed
from llmrun.errors import BusyError, EngineError
from llmrun.runtime import background_jobs
from llmrun.runtime.lifecycle import effects, messages, state_machine
from llmrun.runtime.lifecycle.state import EngineStatus, Phase, State
from llmrun.runtime.loading.engine_thread import EngineThread
from llmrun.runtime.loading.pool_admission import PoolAdmission
from llmrun.runtime.model_spec import ModelSpec
from llmrun.system.interruptible import next_of

_LONGEST_SLEEP_S = 3600  # a queue takes no infinite timeout

# A finaliser or a log handler may wait for the supervisor while it holds a lock that the supervisor needs. So the two
# waits that those can reach have a limit.
_BARRIER_WAIT_S = 2
_CLOSE_WAIT_S = 30

_log = logging.getLogger("llmrun")


class Supervisor:
    """Runs one model's lifecycle. Every method is safe from any thread, since all they do is post messages.

    Its thread never blocks on anything but its queue. It ends when the model is closed and the engine is gone.
    """

    def __init__(self, name: str, spec: ModelSpec, admission: PoolAdmission | None = None) -> None:
        self.name = name
        self.is_pinned = False  # its pool sets this, from the presets that share it
        self.registry = WorkerRegistry(spec.options)
        self._admission = admission or PoolAdmission()
        self._state = state_machine.initial_state(name, spec)
        self._inbox: queue.SimpleQueue[messages.Message] = queue.SimpleQueue()
        self._ids = itertools.count()
        self._engine: EngineThread | None = None
        self._has_ended = False
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._run, name="llmrun_supervisor", daemon=True)
        self._thread.start()

    @property
    def state(self) -> State:
        """Returns the latest state at once. It may not yet show a message that the caller has just posted."""
        return self._state

    def synced_state(self) -> State:
        """Returns a state that shows all the messages posted so far."""
        if self._can_wait():
            self._call_briefly(messages.Barrier(), _BARRIER_WAIT_S)
        return self._state

    def post(self, message: messages.Message) -> None:
        """Queues a message. It takes no lock, so it is safe in a finaliser or a signal handler."""
        self._inbox.put(message)
        if self._has_ended:
            self._refuse_the_rest()

    def start(self, action: messages.Action, sink: messages.Sink) -> Callable[[], None]:
        """Posts an action whose events go to `sink`, and returns a function that cancels it."""
        id = next(self._ids)
        self.post(messages.Call(id, action, sink))
        return lambda: self.post(messages.CancelCall(id))

    def call(self, action: messages.Action) -> Any:
        """Posts an action, and waits for its answer or raises its error. Ctrl-C cancels it."""
        self.check_open()
        if not self._can_wait():
            raise BusyError(
                f"{self.name} can't be waited for on one of its own threads, as in a finaliser or a log handler. Make "
                "the call from another thread."
            )
        events: queue.SimpleQueue[Event | Outline] = queue.SimpleQueue()
        cancel = self.start(action, events.put)
        try:
            event = next_of(events)
        except BaseException:
            cancel()
            raise
        if isinstance(event, Failed):
            raise copy.copy(event.error)  # one error may end many calls, and each needs its own traceback
        assert isinstance(event, Answer)
        return event.value

    def rendered(self, render: messages.Render) -> messages.Submit:
        """Writes a request for the present model, on the caller's thread, so that its errors are raised there."""
        self.check_open()
        spec = self._state.spec
        return messages.Submit(render, spec, render(spec))

    def submit(self, render: messages.Render, sink: messages.Sink) -> Callable[[], None]:
        """Opens a request whose events go to `sink`, and returns a function that cancels it."""
        return self.start(self.rendered(render), sink)

    def close(self) -> None:
        """Fails what is open, and waits until the engine's process is gone. A fork leaves its parent's engine alone."""
        if self._can_wait():
            self._call_briefly(messages.Close(), _CLOSE_WAIT_S)
        else:
            self.start(messages.Close(), _ignore)

    def check_open(self) -> None:
        """Raises EngineError if the model is closed, or belongs to the parent of this process."""
        self.check_process()
        if self._state.phase is Phase.CLOSED:
            raise EngineError(state_machine.CLOSED_MESSAGE)

    def check_process(self) -> None:
        """Raises EngineError in a fork of the process that made the model, since the thread is not there."""
        if os.getpid() != self._process_id:
            raise EngineError("A model can't be used across a fork. Load it in the process that uses it.")

    def _can_wait(self) -> bool:
        """Says whether an answer can come while this thread waits. Finalisers and log handlers run on any thread."""
        own_threads = (self._thread, self._engine)
        return os.getpid() == self._process_id and threading.current_thread() not in own_threads

    def _call_briefly(self, action: messages.Action, timeout_s: float) -> None:
        events: queue.SimpleQueue[Event | Outline] = queue.SimpleQueue()
        self.start(action, events.put)
        with contextlib.suppress(queue.Empty):
            events.get(timeout=timeout_s)

    def _run(self) -> None:
        while not (self._state.phase is Phase.CLOSED and self._state.engine is EngineStatus.ABSENT):
            message = self._next_message()
            try:
                self._apply(message)
            except Exception as error:
                self._close_after_fault(error, message)
        self._has_ended = True
        self._refuse_the_rest()

    def _close_after_fault(self, error: Exception, message: messages.Message) -> None:
        """Closes the model after a fault in the state machine, so that nobody waits for ever."""
        traceback.print_exception(error)
        if self._state.phase is not Phase.CLOSED:
            failure = EngineError(f"{self.name} failed unexpectedly: {error!r}. Load it again.")
            self._apply(messages.Call(next(self._ids), messages.Close(failure), _ignore))
            self.post(message)  # it has not been read, and may be a call that needs its answer

    def _next_message(self) -> messages.Message:
        remaining_s = state_machine.next_deadline(self._state) - time.monotonic()
        try:
            return self._inbox.get(timeout=min(max(0, remaining_s), _LONGEST_SLEEP_S))
        except queue.Empty:
            return messages.Timer()

    def _apply(self, message: messages.Message) -> None:
        # The state is published first, so that a caller who gets an answer sees the state that led to it.
        self._state, todo = state_machine.transition(self._state, message, time.monotonic())
        for effect in todo:
            try:
                self._carry_out(effect)
            except Exception:  # such as a user's log handler's, which must not cost the next caller an answer
                traceback.print_exc()

    def _refuse_the_rest(self) -> None:
        """Answers the calls that came too late for the thread. Any thread may, since a closed state is final."""
        with contextlib.suppress(queue.Empty):
            while True:
                _, todo = state_machine.transition(self._state, self._inbox.get_nowait(), time.monotonic())
                for effect in todo:
                    self._carry_out(effect)

    def _carry_out(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Deliver():
                effect.sink(effect.event)
            case effects.Send():
                assert self._engine
                self._engine.send(effect.id, effect.command)
            case effects.StartEngine():
                self._engine = EngineThread(self, effect, self._admission)
                self._engine.start()
            case effects.StopEngine():
                assert self._engine
                self._engine.stop()
            case effects.Log():
                _log.log(logging.WARNING if effect.is_warning else logging.INFO, "%s", effect.text)
            case _:
                background_jobs.start(effect, self.registry, self.post)


def _ignore(_: Event | Outline) -> None:
    """Is the sink of a call that nobody waits for."""
