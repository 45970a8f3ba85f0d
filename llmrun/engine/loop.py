"""The decode loop."""

import queue
from collections.abc import Sequence
from typing import NoReturn

from llmrun.engine.outbox import Outbox
from llmrun.engine.protocol import Event, Failed, Step
from llmrun.engine.request import Request
from llmrun.engine.runner import Runner
from llmrun.engine.scheduler import Scheduler
from llmrun.errors import Error


class Loop:
    def __init__(self, runner: Runner, scheduler: Scheduler[Request], outbox: Outbox) -> None:
        self._runner, self._scheduler, self._outbox = runner, scheduler, outbox
        self._inbox: queue.SimpleQueue[Sequence[Request] | int] = queue.SimpleQueue()

    def submit(self, choices: Sequence[Request]) -> None:
        """From any thread."""
        self._inbox.put(choices)

    def cancel(self, id: int) -> None:
        """From any thread. It takes effect before the next step."""
        self._inbox.put(id)

    def run(self) -> NoReturn:
        while True:
            if self._scheduler.idle:
                self._outbox.flush()
                self._take(self._inbox.get())
            self.take_messages()
            if not self._scheduler.idle:
                self.step()

    def take_messages(self) -> None:
        while not self._inbox.empty():
            self._take(self._inbox.get())

    def step(self) -> None:
        scheduled = self._scheduler.schedule()
        spans = [span for _, span in scheduled]
        has_prompt = any(len(span.tokens) > 1 or not request.has_output for request, span in scheduled)
        if has_prompt:  # which may take far longer than the steps before it
            self._outbox.flush()
        rows = self._runner.decode(spans)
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
        self._outbox.add(events)
        if has_prompt or any(not isinstance(event, Step) or event.finish for _, event in events):
            self._outbox.flush()  # a first token and a last one never wait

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
