"""Holds one engine process, from the side of the user's process."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llmrun.cluster.client import sessions
from llmrun.engine.protocol import Command, Event, Load, NeedPixels, Notice, Quit, Ready, Unsaved
from llmrun.errors import EngineError, Error, KilledError, OutOfMemoryError
from llmrun.runtime.loading.load_progress import LoadProgress
from llmrun.runtime.loading.pixel_sender import PixelSender
from llmrun.system.child_process import Child
from llmrun.types.workers import WeightsSent, WorkerBusy

_MOST_QUIT_S = 25  # for an engine to finish its step and write its prefixes to the disk

_log = logging.getLogger("llmrun")


class EngineClient:
    """Starts an engine process that loads a model. One thread reads it and stops it; any may `send` and `end`.

    `on_progress` gets the name of a worker's device and the share of its weights that has been sent.
    """

    def __init__(
        self, load: Load, on_progress: Callable[[str, float], None], on_busy: Callable[[WorkerBusy], None]
    ) -> None:
        self._session = load.relay
        self._progress = LoadProgress(load.plan, on_progress)
        self._child = Child("llmrun.engine")
        self._child.send(load)
        self._messages = _without_reports(self._child.messages(), on_busy)
        self._pixels = PixelSender(self._child.send)
        self._has_unsaved = False
        self._deadline = threading.Timer(_MOST_QUIT_S, self._child.kill)
        self._deadline.daemon = True
        self.pid = self._child.pid

    def wait_ready(self) -> Ready:
        """Waits until the model is loaded, or raises why it can't be."""
        while isinstance(message := next(self._messages, None), WeightsSent):
            self._progress.update(message)
        if isinstance(message, Ready):
            return message
        error = self._cause_of_end(message, "\nCheck the load options and the file.")
        # A GPU's kernels take scratch memory in the first step, and abort or fail it where there is none.
        if isinstance(error, EngineError) and OutOfMemoryError.SIGNS.search(str(error)):
            raise OutOfMemoryError(str(error), "")
        raise error

    def events(self) -> Iterator[list[tuple[int, Event]]]:
        """Yields the engine's events until the process ends, and then raises why it did."""
        while isinstance(message := next(self._messages, None), list | Unsaved | NeedPixels):
            if isinstance(message, Unsaved):
                self._has_unsaved = message.is_likely
            elif isinstance(message, NeedPixels):
                self._pixels.answer(message)
            else:
                yield message
        raise self._cause_of_end(message)

    def send(self, id: int, command: Command) -> None:
        """Queues a command without blocking."""
        self._pixels.note(id, command)
        self._child.send((id, command))

    def end(self) -> None:
        """Ends the process without waiting for that. If it has prefixes to save, it gets the time. Call it once."""
        if not self._has_unsaved:
            self._child.kill()
            return
        with contextlib.suppress(RuntimeError):  # the interpreter is ending, and then waits only so long itself
            self._deadline.start()
        self.send(0, Quit())

    def stop(self) -> None:
        """Kills the process, and returns when it holds no memory or worker any more."""
        self._deadline.cancel()
        self._child.stop()
        sessions.note_ended(self._session)

    def _cause_of_end(self, reported: Error | None, advice: str = "") -> Error:
        """Stops the process and returns the best account of its end: its own, or its exit status."""
        cause = "" if reported else self._child.cause_of_death()
        self.stop()
        if reported:
            return reported
        if self._child.was_killed():
            return KilledError(f"The engine {cause}")
        return EngineError(f"The engine {cause}{advice}")


def _without_reports(messages: Iterator[Any], on_busy: Callable[[WorkerBusy], None]) -> Iterator[Any]:
    """Yields an engine's messages, but for its notices, which it logs, and its workers' times."""
    for message in messages:
        if isinstance(message, Notice):
            _log.warning("%s", message.text)
        elif isinstance(message, WorkerBusy):
            on_busy(message)
        else:
            yield message
