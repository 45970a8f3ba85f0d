"""The decode loop."""

import queue
from collections.abc import Callable, Sequence
from typing import NoReturn

from llmrun.engine.protocol import Event, Failed
from llmrun.engine.request import Request
from llmrun.engine.runner import Runner
from llmrun.engine.scheduler import Scheduler
from llmrun.errors import Error

Emit = Callable[[list[tuple[int, Event]]], None]


class Loop:
    def __init__(self, runner: Runner, scheduler: Scheduler[Request], emit: Emit) -> None:
        self._runner, self._scheduler, self._emit = runner, scheduler, emit
        self._inbox: queue.SimpleQueue[Sequence[Request] | int] = queue.SimpleQueue()

    def submit(self, choices: Sequence[Request]) -> None:
        """From any thread."""
        self._inbox.put(choices)

    def cancel(self, id: int) -> None:
        """From any thread. It takes effect before the next step."""
        self._inbox.put(id)

    def run(self) -> NoReturn:
        while True:
            while self._scheduler.idle or not self._inbox.empty():
                self._take(self._inbox.get())
            self.step()

    def step(self) -> None:
        scheduled = self._scheduler.schedule()
        rows = self._runner.decode([span for _, span in scheduled])
        events: list[tuple[int, Event]] = []
        for request, logits in zip((request for request, span in scheduled if span.wants_logits), rows, strict=True):
            try:
                step = request.advance(logits)
            except Error as error:
                events.append((request.id, Failed(error)))
                continue
            events.append((request.id, step))
            if step.finish:
                self._scheduler.remove(request)
        for id, event in events:
            if isinstance(event, Failed):
                self._drop(id)
        if events:
            self._emit(events)

    def _take(self, message: Sequence[Request] | int) -> None:
        if isinstance(message, int):
            self._drop(message)
        else:
            for request in message:
                self._scheduler.add(request)

    def _drop(self, id: int) -> None:
        for request in (*self._scheduler.running, *self._scheduler.waiting):
            if request.id == id:
                self._scheduler.remove(request)
