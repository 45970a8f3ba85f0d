"""The decode loop."""

import queue
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from llmrun.engine.kv.offload import KVOffload
from llmrun.engine.model_runner import Logits, ModelRunner
from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.prefill_budget import PrefillBudget
from llmrun.engine.protocol import Answer, Event, Failed, Step
from llmrun.engine.request import Request
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.policy import SpeculationPolicy
from llmrun.engine.step_deadline import StepDeadline
from llmrun.errors import Error
from llmrun.types.batch import Span

_QUICK_DRAFT_TOKENS = 8


class EngineCore:
    """`submit`, `cancel` and `call` are for any thread, and take effect before the next step."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler[Request],
        speculation: SpeculationPolicy,
        stash: KVOffload,
        outbox: OutputBuffer,
        step_deadline: StepDeadline,
    ) -> None:
        self._runner, self._scheduler, self._stash, self._outbox = runner, scheduler, stash, outbox
        self._speculation, self._step_deadline = speculation, step_deadline
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.pace = PrefillBudget()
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
                self._step_deadline.rest()
                message = self._inbox.get()
                self._step_deadline.work()
                message()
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
        self._speculation.follow(self._scheduler.running)
        scheduled = self._scheduler.schedule(self.pace.tokens, self._speculation.propose)
        spans = [span for _, span in scheduled]
        has_prompt = any(len(span.tokens) > span.outputs or not request.has_output for request, span in scheduled)
        draft_tokens = sum(span.outputs - 1 for span in spans if span.outputs)
        if has_prompt or draft_tokens > _QUICK_DRAFT_TOKENS:  # which may take far longer than the steps before it
            self._outbox.flush()
        self._step_deadline.begin_step(spans)
        started = time.perf_counter()
        rows = self._runner.decode(spans)
        seconds = time.perf_counter() - started
        self._step_deadline.end_step(seconds)
        self._speculation.observe(draft_tokens, seconds)
        if has_prompt:
            self.pace.observe(sum(len(span.tokens) for span in spans), seconds, len(rows) > 0)
        events: list[tuple[int, Event]] = []
        end = 0
        for request, span in scheduled:
            if span.outputs:
                start, end = end, end + span.outputs
                events += ((request.id, event) for event in self._advance(request, span, rows[start:end]))
        # A first token and a last one never wait.
        self._report(events, has_prompt or any(not isinstance(event, Step) or event.finish for _, event in events))

    def _advance(self, request: Request, span: Span, rows: Logits) -> list[Event]:
        """A row is good for as long as the request draws what was drafted."""
        if request.is_scoring:
            request.score(span.start, rows)
            if span.start + len(rows) < len(request.tokens):
                return []
            span, rows = span._replace(outputs=1), rows[-1:]
        draft, events = span.tokens[len(span.tokens) - span.outputs + 1 :], list[Event]()
        request.draft_tokens += len(draft)
        finished = False
        for logits, drafted in zip(rows, (*draft, None), strict=True):
            try:
                events.append(step := request.advance(logits, drafted))
            except Error as error:
                events.append(Failed(error))
                break
            if (finished := bool(step.finish)) or step.token != drafted:
                break
        if draft:
            self._scheduler.settle(request)
        if finished:
            self._scheduler.remove(request)
        return events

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
