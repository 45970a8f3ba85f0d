"""Keeps a model's requests, and an engine for them while one is wanted. They outlive an engine, however it ends."""

import contextlib
import functools
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from llmrun.engine.protocol import Answer, Cancel, Event, Failed, Pause, Ready, Step
from llmrun.errors import EngineError, Error, ModelError, OutOfMemoryError
from llmrun.runtime.lifecycle.crash_isolation import GUILTY, PATIENCE, Blame
from llmrun.runtime.lifecycle.request_state import Order, RequestState, Sink, Totals
from llmrun.runtime.loading.engine_client import EngineClient
from llmrun.runtime.loading.loader import Loader
from llmrun.runtime.model_spec import ModelSpec
from llmrun.runtime.planner_client import Neighbours
from llmrun.runtime.run import Run

Turn = Callable[["Supervisor", Loader], contextlib.AbstractContextManager[Neighbours]]
"""Waits until a model may load, and says beside what. The turn lasts until the load has ended."""

STARTING = ("loading", "recovering", "waiting")  # the states in which an engine is on its way

_LASTING_S = 60

_log = logging.getLogger("llmrun")


class Supervisor:
    """Safe from any thread. Only `unload` and `close` block, until the process has ended."""

    def __init__(self, name: str, model_spec: ModelSpec, turn: Turn | None = None) -> None:
        self.name, self.model_spec = name, model_spec
        self._turn: Turn = turn or (lambda *_: contextlib.nullcontext(Neighbours()))
        self.lock = threading.RLock()  # a finaliser may close the model on a thread that has it
        self._ids, self._owner = itertools.count(), os.getpid()
        self._entries: dict[int, RequestState] = {}
        self._run: Run | None = None
        self._detached: EngineClient | None = None
        self._holds = 0
        self.closed = self.is_emptied = False
        self.pause: Pause | None = None
        self._error: Error | None = None
        self._blame = Blame(self._entries)
        self.recoveries = self._vain_engines = 0  # the latter have ended in a row, soon and without a reply
        self.last_ready: Ready | None = None
        self.last_used = 0.0
        self.totals = Totals()

    @property
    def state(self) -> str:
        if run := self._run:
            return run.state
        return "closed" if self.closed else "stopped" if self._error else "unloaded"

    @property
    def error(self) -> Error | None:
        """That ended the last engine, or keeps the next from starting."""
        return run.cause if (run := self._run) else self._error

    @property
    def progress(self) -> dict[str, float]:
        run = self._run
        return dict(engine.loaded) if run and not run.ready.done() and (engine := run.engine) else {}

    @property
    def pid(self) -> int | None:
        run = self._run
        return engine.pid if run and (engine := run.engine) else None

    @property
    def requests(self) -> list[RequestState]:
        return [entry for entry in list(self._entries.values()) if not entry.is_control]

    def submit(self, order: Order, sink: Sink) -> Callable[[], None]:
        """Loads the model if need be; but a control is then answered with None. Returns a function that cancels."""
        self.check_open()
        entry = RequestState(order, self.model_spec, sink, self.totals)
        with self.lock:
            self.check_open()
            if entry.is_control and self.state != "ready":
                entry.deliver(Answer(None))
                return lambda: None
            self._entries[id := next(self._ids)] = entry
            self._dispatch(id)
        return lambda: self._cancel(id)

    def load(self, model_spec: ModelSpec | None = None) -> Future[Ready]:
        """Another edition takes the place of the present one if it loads. If not, no request fails for that."""
        with self.lock:
            self.check_open()
            if model_spec or not self._run:
                self._begin(Run(model_spec or self.model_spec))
            assert self._run
            return self._run.ready

    def restart(self) -> None:
        self.load(self.model_spec)

    def unload(self) -> None:
        """Open requests stay open, and go on in the next engine."""
        with self.lock:
            if self.closed or self.state == "ready":
                self._detach()
        self.stop_detached()

    def stop_detached(self) -> None:
        """Returns when no earlier engine holds memory or a worker any more."""
        if engine := self._detached:
            engine.stop()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Meanwhile, new requests wait here."""
        with self.lock:
            self._holds += 1
        try:
            yield
        finally:
            with self.lock:
                self._holds -= 1
                self.dispatch()

    def dispatch(self) -> None:
        """Sends what has waited and now may go."""
        with self.lock:
            for id in list(self._entries):
                self._dispatch(id)

    def abort(self) -> None:
        with self.lock:
            for id, entry in list(self._entries.items()):
                if entry.generates:
                    self._cancel(id)
                    entry.abort()

    def close(self) -> None:
        if os.getpid() == self._owner:  # a fork's exit must leave its parent's engine alone
            with self.lock:
                self.closed = True
                self._fail(EngineError("The model was closed before this request had finished."))
            self.unload()

    def check_open(self) -> None:
        if os.getpid() != self._owner:
            raise EngineError("A model can't be used across a fork. Load it in the process that uses it.")
        if self.closed:
            raise EngineError("This model has been closed. Load it again.")

    def _cancel(self, id: int) -> None:
        """Takes no lock, so that it is safe in a finaliser or a signal handler."""
        if self._entries.pop(id, None) and (run := self._run) and (engine := run.engine):
            self.last_used = time.monotonic()
            engine.send(id, Cancel())

    def _dispatch(self, id: int) -> None:
        entry, run = self._entries.get(id), self._run
        if not entry or entry.sent or (entry.generates and self._holds):
            return
        if not (run or (entry.generates and self.pause)):
            self.load()
        elif run and run.engine and run.ready.done() and (entry.is_control or self._blame.on_trial in (None, id)):
            try:
                run.engine.send(id, entry.command_for(run.model_spec))
            except Error as error:
                self._deliver(id, Failed(error))
            entry.sent = True
            self.is_emptied &= bool(self.pause) or not entry.generates
            if id not in self._entries:  # its cancellation may have overtaken it
                run.engine.send(id, Cancel())

    def _deliver(self, id: int, event: Event) -> None:
        if isinstance(event, Step) and event.finish:
            self._vain_engines = 0
        if (entry := self._entries.get(id)) and entry.deliver(event):
            self.last_used = self.last_used if entry.is_control else time.monotonic()
            self._entries.pop(id, None)

    def _fail(self, error: Error) -> None:
        for id in list(self._entries):
            self._deliver(id, Failed(error))

    def _detach(self) -> None:
        """Whatever the engine still says is ignored."""
        run, self._run, self.is_emptied = self._run, None, False
        for id, entry in list(self._entries.items()):
            entry.sent = False
            if entry.is_control:
                self._deliver(id, Answer(None))
        self._detached = run.engine if run and run.engine else self._detached

    def _begin(self, run: Run, first: Callable[[], None] = lambda: None) -> None:
        self._detach()
        self._run, self._error = run, None
        threading.Thread(target=self._live, args=(run, first), name="llmrun_supervisor", daemon=True).start()

    def _live(self, run: Run, first: Callable[[], None]) -> None:
        try:
            self.stop_detached()
            first()
            loads = run.model_spec.loads
            loads.least_context = lambda: max((each.needed_tokens for each in self.requests), default=0)
            adopt, on_ready = functools.partial(self._adopt, run), functools.partial(self._on_ready, run)
            for events in run.start(self.name, lambda: self._turn(self, loads), adopt, on_ready).events():
                with self.lock:
                    for id, event in events if self._run is run else ():
                        self._deliver(id, event)
        except OutOfMemoryError as error:
            self._end(run, ModelError(str(error)))
        except Error as error:
            self._end(run, error)
        except Exception as error:  # such as no memory for a process; whoever waits must hear of it
            _log.debug("The supervisor failed.", exc_info=True)
            self._end(run, EngineError(f"{self.name} failed unexpectedly: {error!r}."))

    def _adopt(self, run: Run, engine: EngineClient | None) -> None:
        with self.lock:
            run.engine = engine if self._run is run else engine or run.engine  # which `_end` must still stop
            if self._run is not run:
                raise EngineError("The model was reloaded while it was loading.")

    def _on_ready(self, run: Run, engine: EngineClient, ready: Ready) -> None:
        with self.lock:
            self._adopt(run, engine)
            self.model_spec, self.last_ready, self.last_used = run.model_spec, ready, time.monotonic()
            if self.pause:
                engine.send(next(self._ids), self.pause)
            run.ready_at, has_trials = time.monotonic(), self._blame.on_trial is not None
            run.ready.set_result(ready)
            self.dispatch()
        _log.log(logging.WARNING if run.cause else logging.INFO, "%s is ready. %s.", self.name, ready.plan)
        if has_trials:
            threading.Thread(target=self._hold_trials, args=(run,), name="llmrun_trials", daemon=True).start()

    def _hold_trials(self, run: Run) -> None:
        """It polls, since a cancellation can't take a lock."""
        while self._run is run:
            time.sleep(0.02)
            with self.lock:
                is_over = self._blame.on_trial is None
                self.dispatch()
            if is_over:
                return

    def _end(self, run: Run, error: Error) -> None:
        if run.engine:
            run.engine.stop()
        with self.lock:
            if self._run is run:
                has_lasted = run.ready.done() and time.monotonic() - run.ready_at > _LASTING_S
                self._vain_engines = 1 if has_lasted else self._vain_engines + 1
                if run.ready.done() and (self.requests or self._vain_engines < GUILTY):
                    sent = [id for id, entry in list(self._entries.items()) if entry.sent and not entry.is_control]
                    self.recoveries += 1
                    self._begin(heir := Run(run.model_spec, error), lambda: self._inquire(run, heir, error, sent))
                    return
                if self.requests or self.last_ready:  # a first load's caller hears of it anyway
                    _log.info("%s: %s", self.name, str(error).removeprefix(f"{self.name} "))
                self._detach()
                if run.model_spec is self.model_spec:
                    self._error = error
                    self._fail(error)
                self.dispatch()
        if not run.ready.done():
            run.ready.set_exception(EngineError("The model was closed while it was loading.") if self.closed else error)

    def _inquire(self, ended: Run, heir: Run, error: Error, sent: list[int]) -> None:
        heir.cause, is_explained = ended.model_spec.loads.diagnose(error, ended.ready.result().plan)
        _log.warning("%s\nLoading %s again. Open requests will go on.", heir.cause, self.name)
        with self.lock:
            if (guilty := self._blame.crashed_with(sent, is_explained)) is not None:
                times = PATIENCE * GUILTY if is_explained else GUILTY
                message = f"This request ended the engine {times} times in a row, so it is given up. {heir.cause}"
                self._deliver(guilty, Failed(EngineError(message)))
