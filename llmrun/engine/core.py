"""The decode loop."""

import queue
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from llmrun.engine.kv.offload import KVOffload
from llmrun.engine.model_runner import ModelRunner
from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.prefill_budget import PrefillBudget
from llmrun.engine.protocol import Answer, Failed, Step
from llmrun.engine.request import Request
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.policy import SpeculationPolicy
from llmrun.engine.step_deadline import StepDeadline
from llmrun.errors import Error

_QUICK_DRAFT_TOKENS = 8


class EngineCore:
    """`submit`, `cancel` and `call` are for any thread, and take effect before the next step."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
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
        self._inbox.put(lambda: self._scheduler.abort(id))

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
            for id in {request.id for request in self._scheduler.requests}:
                self._scheduler.abort(id)
                self._outbox.add([(id, Failed(error))])
            self._outbox.flush()
            return
        self._speculation.update(self._scheduler.running)
        step = self._scheduler.schedule(self.pace.tokens, self._speculation.propose)
        if step.has_prompt or step.draft_tokens > _QUICK_DRAFT_TOKENS:  # it may take far longer than those before it
            self._outbox.flush()
        self._step_deadline.begin_step(step.batch)
        started = time.perf_counter()
        output = self._runner.submit(step.batch).result()
        seconds = time.perf_counter() - started
        self._step_deadline.end_step(seconds)
        self._speculation.observe(step, output, seconds)
        if step.has_prompt:
            self.pace.observe(step.cells, seconds, len(output.logits) > 0)
        events = self._scheduler.update_from_output(step, output)
        self._outbox.add(events)
        # A first token and a last one never wait.
        if step.has_prompt or any(not isinstance(event, Step) or event.finish for _, event in events):
            self._outbox.flush()
