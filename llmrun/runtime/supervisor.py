"""Keeps a model's requests, and an engine for them while one is wanted. They outlive an engine that it stops."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from llmrun.engine.protocol import Answer, Cancel, Event, Failed, Pause, Ready, Step
from llmrun.errors import EngineError, Error, ModelError, OutOfMemoryError
from llmrun.runtime.edition import Edition
from llmrun.runtime.engine import Engine
from llmrun.runtime.ledger import Entry, Order, Sink
from llmrun.runtime.loads import Loads, Neighbours

Turn = Callable[["Supervisor", Loads], contextlib.AbstractContextManager[Neighbours]]
"""Waits until a model may load, and says beside what. The turn lasts until the load has ended."""

_log = logging.getLogger("llmrun")


@dataclass(eq=False)
class _Run:
    """One engine's life, from its planning on."""

    edition: Edition
    ready: Future[Ready] = field(default_factory=Future)
    engine: Engine | None = None


class Supervisor:
    """Safe from any thread. Only `unload` and `close` block, until the process has ended."""

    def __init__(self, name: str, edition: Edition, turn: Turn | None = None) -> None:
        self.name, self.edition = name, edition
        self._turn: Turn = turn or (lambda *_: contextlib.nullcontext(Neighbours()))
        self.lock = threading.RLock()  # a finaliser may close the model on a thread that has it
        self._ids, self._owner = itertools.count(), os.getpid()
        self._entries: dict[int, Entry] = {}
        self._run: _Run | None = None
        self._detached: Engine | None = None
        self._holds = 0
        self.closed = self.is_emptied = False
        self.pause: Pause | None = None
        self.error: Error | None = None  # that ended the last engine, until there is another
        self.last_ready: Ready | None = None
        self.last_used = 0.0
        self.draft_tokens = self.draft_tokens_accepted = 0  # of finished replies

    @property
    def state(self) -> str:
        if run := self._run:
            return "ready" if run.ready.done() else "loading"
        return "closed" if self.closed else "stopped" if self.error else "unloaded"

    @property
    def pid(self) -> int | None:
        run = self._run
        return run.engine.pid if run and run.engine else None

    @property
    def requests(self) -> list[Entry]:
        return [entry for entry in list(self._entries.values()) if not entry.is_control]

    def submit(self, order: Order, sink: Sink) -> Callable[[], None]:
        """Loads the model if need be; but a control is then answered with None. Returns a function that cancels."""
        self.check_open()
        entry = Entry(order, self.edition, sink)
        with self.lock:
            self.check_open()
            if entry.is_control and self.state != "ready":
                entry.deliver(Answer(None))
                return lambda: None
            self._entries[id := next(self._ids)] = entry
            self._dispatch(id)
        return lambda: self._cancel(id)

    def load(self, edition: Edition | None = None) -> Future[Ready]:
        """Another edition takes the place of the present one if it loads. If not, no request fails for that."""
        with self.lock:
            self.check_open()
            if edition or not self._run:
                self._detach()
                self._run, self.error = _Run(edition or self.edition), None
                threading.Thread(target=self._live, args=(self._run,), name="llmrun_supervisor", daemon=True).start()
            return self._run.ready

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
                self._fail(EngineError("The model was closed before this request had finished."), unsent_too=True)
            self.unload()

    def check_open(self) -> None:
        if os.getpid() != self._owner:
            raise EngineError("A model can't be used across a fork. Load it in the process that uses it.")
        if self.closed:
            raise EngineError("This model has been closed. Load it again.")

    def _cancel(self, id: int) -> None:
        """Takes no lock, so that it is safe in a finaliser or a signal handler."""
        if self._entries.pop(id, None) and (run := self._run) and run.engine:
            self.last_used = time.monotonic()
            run.engine.send(id, Cancel())

    def _dispatch(self, id: int) -> None:
        entry, run = self._entries.get(id), self._run
        if not entry or entry.sent or (entry.generates and self._holds):
            return
        if not (run or (entry.generates and self.pause)):
            self.load()
        elif run and run.engine and run.ready.done():
            try:
                run.engine.send(id, entry.command_for(run.edition))
            except Error as error:
                self._deliver(id, Failed(error))
            entry.sent = True
            self.is_emptied &= bool(self.pause) or not entry.generates
            if id not in self._entries:  # its cancellation may have overtaken it
                run.engine.send(id, Cancel())

    def _deliver(self, id: int, event: Event) -> None:
        if isinstance(event, Step) and event.finish:
            self.draft_tokens += event.finish.draft_tokens
            self.draft_tokens_accepted += event.finish.draft_tokens_accepted
        if (entry := self._entries.get(id)) and entry.deliver(event):
            self.last_used = self.last_used if entry.is_control else time.monotonic()
            self._entries.pop(id, None)

    def _fail(self, error: Error, unsent_too: bool) -> None:
        for id, entry in list(self._entries.items()):
            if entry.sent or unsent_too:
                self._deliver(id, Failed(error))

    def _detach(self) -> None:
        """Whatever the engine still says is ignored."""
        run, self._run, self.is_emptied = self._run, None, False
        for id, entry in list(self._entries.items()):
            entry.sent = False
            if entry.is_control:
                self._deliver(id, Answer(None))
        self._detached = run.engine if run and run.engine else self._detached

    def _live(self, run: _Run) -> None:
        try:
            self.stop_detached()
            with self._turn(self, run.edition.loads) as neighbours:
                engine = self._start_engine(run, neighbours)
            for events in engine.events():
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

    def _start_engine(self, run: _Run, neighbours: Neighbours) -> Engine:
        def attempt(engine: Engine) -> Ready:
            with self.lock:
                run.engine = engine
                self._check_wanted(run)
            return engine.wait_ready()

        engine, ready = run.edition.loads.start(neighbours, attempt)
        with self.lock:
            self._check_wanted(run)
            self.edition, self.last_ready, self.last_used = run.edition, ready, time.monotonic()
            if self.pause:
                engine.send(next(self._ids), self.pause)
            run.ready.set_result(ready)
            self.dispatch()
        _log.info("%s is ready. %s.", self.name, ready.plan)
        return engine

    def _check_wanted(self, run: _Run) -> None:
        if self._run is not run:
            raise EngineError("The model was reloaded while it was loading.")

    def _end(self, run: _Run, error: Error) -> None:
        if run.engine:
            run.engine.stop()
        with self.lock:
            if self._run is run:
                self._run, self.is_emptied = None, False
                if run.edition is self.edition:
                    self.error = error
                    self._fail(error, unsent_too=not run.ready.done())
                self.dispatch()
                _log.info("%s: %s", self.name, error)
        if not run.ready.done():
            run.ready.set_exception(EngineError("The model was closed while it was loading.") if self.closed else error)
