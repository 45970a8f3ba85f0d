"""Runs one engine from its planning to its end, and reports to the model's supervisor."""

import logging
import threading

from llmrun.engine.protocol import Command, Load, Ready
from llmrun.errors import EngineError, Error, ModelError
from llmrun.runtime.lifecycle import messages
from llmrun.runtime.lifecycle.effects import StartEngine
from llmrun.runtime.loading.engine_client import EngineClient
from llmrun.runtime.loading.loader import Loader
from llmrun.runtime.loading.owner import Owner
from llmrun.runtime.loading.pool_admission import LoadCancelledError, PoolAdmission
from llmrun.runtime.model_spec import changed_file

_log = logging.getLogger("llmrun")


class _FileChangedError(Exception):
    """A file of the model is not the one that its spec was read from."""


class EngineThread(threading.Thread):
    """Loads a model and passes its engine's events on. The supervisor's thread calls `start`, `send` and `stop`.

    Whatever happens, its last message is exactly one of `messages.EngineEnded`, and no process is left by then.
    """

    def __init__(self, owner: Owner, order: StartEngine, admission: PoolAdmission) -> None:
        super().__init__(name="llmrun_engine", daemon=True)
        self._owner = owner
        self._spec = order.spec
        self._ticket = admission.ticket(owner, order.is_failover)
        self._loader = Loader(owner, order.spec, order.history, self._ticket)
        self._client: EngineClient | None = None

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError as error:  # the system has no thread left, or the interpreter is ending
            self._owner.post(messages.LoadFailed(self._unexpected(error), self._loader.history))

    def send(self, id: int, command: Command) -> None:
        """Sends a command without blocking. It is dropped if the engine has died, which the supervisor will hear of."""
        if client := self._client:
            client.send(id, command)

    def stop(self) -> None:
        """Ends the engine or gives up its load, without blocking."""
        self._ticket.cancel()
        if client := self._client:
            client.end()

    def run(self) -> None:
        try:
            with self._ticket:
                ready = self._load()
                self._owner.post(messages.EngineReady(ready, self._loader.history))
        except _FileChangedError as change:
            self._owner.post(self._read_files_again(str(change)))
        except Exception as error:
            self._owner.post(messages.LoadFailed(self._as_error(error), self._loader.history))
        else:
            self._owner.post(self._serve(ready))

    def _load(self) -> Ready:
        """Loads the model. llama.cpp opens the files by name, so they are checked before that and after it."""
        self._check_files()
        try:
            ready = self._loader.load(self._start_engine)
            self._check_files()
        except Exception:
            self._stop_engine()
            self._check_files()  # if one has changed, that is the cause
            raise
        return ready

    def _start_engine(self, load: Load) -> Ready:
        try:
            self._client = client = EngineClient(load, self._report_progress, self._owner.registry.note_busy)
            self._owner.post(messages.EngineProcess(client.pid))
            self._ticket.check_wanted()  # `stop` may have come before there was a process to kill
            return client.wait_ready()
        except Exception:
            self._stop_engine()
            raise

    def _serve(self, ready: Ready) -> messages.CrashDiagnosed:
        """Passes events on until the engine ends, and then finds out why it did."""
        assert self._client
        try:
            for events in self._client.events():
                self._owner.post(messages.EngineEvents(events))
        except Exception as error:
            cause = self._as_error(error)
        self._owner.post(messages.EngineCrashed(cause))
        self._stop_engine()
        lost_worker = False
        try:
            self._ticket.check_wanted()
            cause, lost_worker = self._loader.diagnose(cause, ready.plan)
        except LoadCancelledError:
            pass
        except Exception:
            _log.debug("The cause of a crash could not be found.", exc_info=True)
        return messages.CrashDiagnosed(cause, lost_worker, self._loader.history)

    def _stop_engine(self) -> None:
        """Ends the process if there is one, and gives its room back to the pool."""
        client = self._client
        self._client = None
        if client:
            client.stop()
        self._ticket.release()
        if client:
            self._owner.post(messages.EngineProcess(None))

    def _report_progress(self, device: str, share: float) -> None:
        self._owner.post(messages.LoadProgress(device, share))

    def _check_files(self) -> None:
        if path := changed_file(self._spec.stamps):
            raise _FileChangedError(f"The file {path} has changed since llmrun read it.")

    def _read_files_again(self, change: str) -> messages.EngineEnded:
        try:
            return messages.FilesChanged(ModelError(change), self._spec.read_again())
        except Exception as error:
            return messages.LoadFailed(ModelError(f"{change} {self._as_error(error)}"), self._loader.history)

    def _as_error(self, error: Exception) -> Error:
        if isinstance(error, Error):
            return error
        if isinstance(error, LoadCancelledError):
            return EngineError("The load was cancelled.")
        return self._unexpected(error)

    def _unexpected(self, error: Exception) -> Error:
        """Returns an error for a failure such as having no memory for a process. Whoever waits must hear of it."""
        _log.debug("The engine thread failed.", exc_info=error)
        return EngineError(f"{self._owner.name} failed unexpectedly: {error!r}.")
