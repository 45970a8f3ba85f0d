"""The decode loop."""

import queue
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from llmrun.engine.outbox import Outbox
from llmrun.engine.pace import Pace
from llmrun.engine.protocol import Answer, Event, Failed, Step
from llmrun.engine.request import Request
from llmrun.engine.runner import Runner
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.stash import Stash
from llmrun.errors import Error


class Loop:
    """`submit`, `cancel` and `call` are for any thread, and take effect before the next step."""

    def __init__(self, runner: Runner, scheduler: Scheduler[Request], stash: Stash, outbox: Outbox) -> None:
        self._runner, self._scheduler, self._stash, self._outbox = runner, scheduler, stash, outbox
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.pace = Pace()
        self.paused = False

    @property
    def has_work(self) -> bool:
        return not (self.paused or self._scheduler.idle)

    def submit(self, choices: Sequence[Request]) -> None:
        self._inbox.put(lambda: self._scheduler.waiting.extend(choices))

    def cancel(self, id: int) -> None:
        self._inbox.put(lambda: self._drop(id))

    def call(self, id: int, function: Callable[[], object]) -> None:
        """Answers with what the function returns or raises."""

        def answer() -> None:
            try:
                self._outbox.add([(id, Answer(function()))])
            except Error as error:
                self._outbox.add([(id, Failed(error))])
            self._outbox.flush()

        self._inbox.put(answer)

    def run(self) -> NoReturn:
        while True:
            if not self.has_work:
                self._outbox.flush()
                self._inbox.get()()
            self.take_messages()
            if self.has_work:
                self.step()

    def take_messages(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def step(self) -> None:
        try:
            self._stash.take()
        except Error as error:
            self._report([(id, Failed(error)) for id in {request.id for request in self._scheduler.requests}], True)
            return
        scheduled = self._scheduler.schedule(self.pace.tokens)
        spans = [span for _, span in scheduled]
        has_prompt = any(len(span.tokens) > 1 or not request.has_output for request, span in scheduled)
        if has_prompt:  # which may take far longer than the steps before it
            self._outbox.flush()
        started = time.perf_counter()
        rows = self._runner.decode(spans)
        if has_prompt:
            self.pace.observe(sum(len(span.tokens) for span in spans), time.perf_counter() - started, len(rows) > 0)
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
        # A first token and a last one never wait.
        self._report(events, has_prompt or any(not isinstance(event, Step) or event.finish for _, event in events))

    def _report(self, events: list[tuple[int, Event]], at_once: bool) -> None:
        for id, event in events:
            if isinstance(event, Failed):
                self._drop(id)
        self._outbox.add(events)
        if at_once:
            self._outbox.flush()

    def _drop(self, id: int) -> None:
        for request in self._scheduler.requests:
            if request.id == id:
                self._scheduler.remove(request)
