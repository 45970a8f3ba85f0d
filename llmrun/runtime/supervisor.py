"""Keeps an engine process, routes its events to requests, and outlives it."""

import itertools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from llmrun.child import Child
from llmrun.engine.protocol import Cancel, Command, Event, Failed, Load, Ready
from llmrun.errors import EngineError, Error, ModelError, OutOfMemoryError, WorkerError
from llmrun.rpc import probe_each

Sink = Callable[[Event], bool]
"""Takes a request's next event, without blocking, and says whether that was the last."""

_log = logging.getLogger("llmrun")


class EngineKilledError(EngineError):
    """From outside, so nothing suggests that another try would fail too."""


@dataclass
class _Engine:
    child: Child
    ready: Future[Ready] = field(default_factory=Future)
    sinks: dict[int, Sink] = field(default_factory=dict)
    early: dict[int, Command] = field(default_factory=dict)  # those sent while it loads
    error: Error | None = None  # set once it has ended


class Supervisor:
    """Safe from any thread. Only `wait_ready` and `close` block."""

    def __init__(self, load: Load, replan: Callable[[Load, OutOfMemoryError], Load]) -> None:
        self._load, self._replan = load, replan
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._owner = os.getpid()
        self._closed = False
        self.last_ready: Ready | None = None
        self._engine = self._start()
        self._first_ready = self._engine.ready

    @property
    def state(self) -> str:
        engine = self._engine
        return (
            "closed" if self._closed else "stopped" if engine.error else "ready" if engine.ready.done() else "loading"
        )

    @property
    def error(self) -> Error | None:
        return self._engine.error

    @property
    def pid(self) -> int | None:
        engine = self._engine
        return None if engine.error else engine.child.pid

    @property
    def open_requests(self) -> int:
        return len(self._engine.sinks)

    def wait_ready(self) -> Ready:
        """The outcome of the first load."""
        return self._first_ready.result()

    def submit(self, command: Command, sink: Sink) -> Callable[[], None]:
        """Starts the engine again if it has died. Returns a function that cancels, and is safe in a finaliser."""
        if os.getpid() != self._owner:
            raise EngineError("A model can't be used across a fork. Load it in the process that uses it.")
        with self._lock:
            if self._closed:
                raise EngineError("This model has been closed. Load it again.")
            if self._engine.error:
                self._engine = self._start()
            engine, id = self._engine, next(self._ids)
            engine.sinks[id] = sink
            if not engine.ready.done():
                engine.early[id] = command
            engine.child.send((id, command))

        def cancel() -> None:
            if engine.sinks.pop(id, None):
                engine.child.send((id, Cancel()))

        return cancel

    def close(self) -> None:
        if os.getpid() == self._owner:  # a fork's exit must leave its parent's engine alone
            with self._lock:
                self._closed = True
            self._engine.child.stop()

    def _start(self) -> _Engine:
        engine = _Engine(Child("llmrun.engine"))
        engine.child.send(self._load)
        threading.Thread(target=self._follow, args=(engine,), name="llmrun_supervisor", daemon=True).start()
        return engine

    def _relay(self, engine: _Engine) -> Error:
        """Until the child ends, and then why it did."""
        last_words = None
        for message in engine.child.messages():
            if isinstance(message, list):
                for id, event in message:
                    if (sink := engine.sinks.get(id)) and sink(event):
                        engine.sinks.pop(id, None)
            elif isinstance(message, Ready):
                self.last_ready = message
                engine.ready.set_result(message)
                engine.early.clear()
            else:
                last_words = message
        error = last_words or self._explain_death(engine)
        engine.child.stop()
        # A GPU's kernels take scratch memory in the first step, and abort or fail it where there is none.
        if isinstance(error, EngineError) and not engine.ready.done() and OutOfMemoryError.SIGNS.search(str(error)):
            return OutOfMemoryError(str(error), "")
        return error

    def _load_again(self, engine: _Engine, error: OutOfMemoryError) -> Error:
        """With a new plan, until that child ends too."""
        try:
            self._load = self._replan(self._load, error)
            with self._lock:
                if self._closed:
                    return EngineError("The model was closed while it was loading.")
                engine.child = Child("llmrun.engine")
                for message in (self._load, *((id, engine.early[id]) for id in list(engine.sinks))):
                    engine.child.send(message)
        except Error as failure:
            return ModelError(str(failure)) if isinstance(failure, OutOfMemoryError) else failure
        except Exception as failure:  # such as no memory for a process; whoever waits must hear of it
            return EngineError(f"{error}\nPlanning again failed: {failure!r}.")
        return self._relay(engine)

    def _follow(self, engine: _Engine) -> None:
        error = self._relay(engine)
        # Only a first load is planned again. Later, that could shorten the context under a program's feet.
        while isinstance(error, OutOfMemoryError) and not self.last_ready:
            error = self._load_again(engine, error)
        with self._lock:
            engine.error = error
        if not engine.ready.done():
            engine.ready.set_exception(error)
        elif not self._closed:
            _log.info("%s", error)
        for id in list(engine.sinks):
            if sink := engine.sinks.pop(id, None):
                sink(Failed(error))

    def _explain_death(self, engine: _Engine) -> Error:
        cause = engine.child.cause_of_death()
        if self._closed:
            return EngineError("The model was closed before this request had finished.")
        if engine.child.was_killed():
            return EngineKilledError(f"The engine {cause} The next request starts it again.")
        # llama.cpp aborts when it loses a worker, and doesn't say which.
        if lost := [
            str(each) for each in probe_each(self._load.plan.recipe.options.params.rpc) if isinstance(each, WorkerError)
        ]:
            return EngineError(f"The engine lost a worker. {' '.join(lost)} The next request loads the model again.")
        next_step = (
            "The next request starts it again." if engine.ready.done() else "Check the load options and the file."
        )
        return EngineError(f"The engine {cause}\n{next_step}")
