"""Holds what the generating loop and the embedding loop share: the inbox, pausing, and the timing of a step."""

import abc
import queue
import time
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.protocol import Answer, Failed, SlotReport
from llmrun.engine.step_deadline import StepDeadline
from llmrun.errors import Error
from llmrun.types.batch import Batch, StepHandle, StepOutput

Work = TypeVar("Work")  # a request, as the input processor has prepared it for this kind of loop


class EngineLoop(abc.ABC, Generic[Work]):
    """Runs steps on the decode thread for as long as there is work, with one step in flight at a time.

    Any thread may call `submit`, `cancel` and `call`. They put a message in the inbox, which takes effect before the
    next step. All other methods are for the decode thread, between steps.
    """

    def __init__(self, output_buffer: OutputBuffer, step_deadline: StepDeadline) -> None:
        self._output_buffer = output_buffer
        self._step_deadline = step_deadline
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.paused = False

    def submit(self, work: Work) -> None:
        self._inbox.put(lambda: self._add(work))

    def cancel(self, id: int) -> None:
        """Drops a request without an event. An id that is not open is ignored."""
        self._inbox.put(lambda: self._abort(id))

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

    def run(self) -> NoReturn:
        while True:
            if not self.has_work:
                self._wait_for_message()
            self.take_messages()
            if self.has_work:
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
            ids = self._open_ids()
            for id in ids:
                self._abort(id)
            self._output_buffer.add([(id, Failed(error)) for id in ids])
            self._output_buffer.flush()
            return
        self._step()

    def _wait_for_message(self) -> None:
        self._output_buffer.flush()
        self._step_deadline.rest()
        message = self._inbox.get()
        self._step_deadline.work()
        message()

    def _execute(self, submit: Callable[[Batch], StepHandle], batch: Batch) -> tuple[StepOutput, float]:
        """Submits a batch under the watchdog's deadline, and returns its output and the seconds that it took.

        The logits are borrowed, so the caller must be done with them before the next step.
        """
        self._step_deadline.begin_step(batch)
        started = time.perf_counter()
        handle = submit(batch)
        output = handle.borrow()
        seconds = time.perf_counter() - started
        self._step_deadline.end_step(seconds)
        return output, seconds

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
        """Makes a batch, has `_execute` compute it, and sends the events that follow from its output."""
