"""Holds what the generating loop and the embedding loop share: the inbox, and pausing."""

import abc
import queue
from collections.abc import Callable
from typing import Generic, TypeVar

from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.protocol import Answer, Failed, SlotReport
from llmrun.errors import Error

Work = TypeVar("Work")  # a request, as the input processor has prepared it for this kind of loop


class EngineLoop(abc.ABC, Generic[Work]):
    """Runs steps on the decode thread for as long as there is work.

    Any thread may call `submit`, `cancel`, `call`, `wake` and `quit`. They put a message in the inbox, which takes
    effect before the next step. All other methods are for the decode thread, between steps. Those that free or forget
    cells need a `drain` first.
    """

    def __init__(self, output_buffer: OutputBuffer) -> None:
        self._output_buffer = output_buffer
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.paused = False
        self._has_quit = False

    def submit(self, work: Work) -> None:
        self._inbox.put(lambda: self._add(work))

    def cancel(self, id: int) -> None:
        """Drops a request without an event. An id that is not open is ignored."""
        self._inbox.put(lambda: self._abort(id))

    def quit(self) -> None:
        """Has `run` return, once what should outlive the process has been saved."""
        self._inbox.put(self._quit)

    def wake(self) -> None:
        """Ends a wait for a message."""
        self._inbox.put(lambda: None)

    def call(self, id: int, function: Callable[[], object]) -> None:
        """Runs the function on the decode thread, and answers that id with what it returns or raises."""

        def answer() -> None:
            try:
                self._output_buffer.add([(id, Answer(function()))])
            except Error as error:
                self._output_buffer.add([(id, Failed(error))])
            self._output_buffer.flush()

        self._inbox.put(answer)

    @property
    def has_work(self) -> bool:
        return not (self.paused or self.is_idle)

    def run(self) -> None:
        while not self._has_quit:
            if not self.has_work:
                self._idle()
            self.take_messages()
            if self.has_work and not self._has_quit:
                self.step()

    def take_messages(self) -> None:
        while not self._inbox.empty():
            message = self._inbox.get()
            message()

    def step(self) -> None:
        """Runs one step. If the cache's memory was given back and can't be taken again, every open request fails."""
        try:
            self.take_memory()
        except Error as error:
            self._fail(self._open_ids(), error)
            return
        self._step()

    def _fail(self, ids: set[int], error: Error) -> None:
        for id in ids:
            self._abort(id)
        self._output_buffer.add([(id, Failed(error)) for id in ids])
        self._output_buffer.flush()

    def drain(self) -> None:
        """Waits for the steps in flight, and sends the events that follow from them."""

    def _quit(self) -> None:
        self._has_quit = True

    def _idle(self) -> None:
        """Passes some time in which there is no work."""
        self._wait_for_message()

    def _wait_for_message(self, holding_s: float = 0) -> None:
        """Carries out the next message. Events that are held back are sent if none has come within `holding_s`."""
        if not self._take_message(holding_s):
            self._output_buffer.flush()
            self._take_message(None)

    def _take_message(self, timeout_s: float | None) -> bool:
        """Carries out the next message, and returns False if none comes in that time."""
        try:
            message = self._inbox.get(timeout=timeout_s)
        except queue.Empty:
            return False
        message()
        return True

    @property
    @abc.abstractmethod
    def is_idle(self) -> bool:
        """Tells whether no request is open."""

    @property
    @abc.abstractmethod
    def is_memory_released(self) -> bool:
        """Tells whether the KV pool and the compute buffers have been given back."""

    @abc.abstractmethod
    def release_memory(self) -> None:
        """Gives the KV pool and the compute buffers back, unless that is done already."""

    @abc.abstractmethod
    def take_memory(self) -> None:
        """Takes them again if they were given back. If there is no room, it raises and changes nothing."""

    @abc.abstractmethod
    def flush_cache(self) -> None:
        """Forgets all that is cached."""

    @abc.abstractmethod
    def retract(self) -> None:
        """Sends the running requests back to the queue."""

    @abc.abstractmethod
    def report_slots(self) -> list[SlotReport]:
        """Describes the choices that hold a slot, oldest first."""

    @abc.abstractmethod
    def _add(self, work: Work) -> None:
        """Opens a request."""

    @abc.abstractmethod
    def _abort(self, id: int) -> None:
        """Drops the request with that id, if it is open."""

    @abc.abstractmethod
    def _open_ids(self) -> set[int]:
        """Returns the ids of the open requests."""

    @abc.abstractmethod
    def _step(self) -> None:
        """Submits a batch, or sends the events that follow from the output of one, or both."""
