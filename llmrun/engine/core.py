"""This is the decode loop of a model that writes text. Each step schedules, runs the model, and updates requests."""

import time
from collections.abc import Sequence

from llmrun.engine.kv.offload import KVOffload
from llmrun.engine.loop import EngineLoop
from llmrun.engine.model_runner import ModelRunner
from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.prefill_budget import PrefillBudget
from llmrun.engine.protocol import Event, SlotReport, Step
from llmrun.engine.request import Request
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.policy import SpeculationPolicy
from llmrun.engine.step_deadline import StepDeadline

_QUICK_DRAFT_TOKENS = 8  # a step with more may take far longer than a plain one


class EngineCore(EngineLoop[Sequence[Request]]):
    """The loop that generates. Its unit of work is a request's choices."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        speculation: SpeculationPolicy,
        offload: KVOffload,
        output_buffer: OutputBuffer,
        step_deadline: StepDeadline,
        prefill_budget: PrefillBudget,
    ) -> None:
        super().__init__(output_buffer, step_deadline)
        self._runner = runner
        self._scheduler = scheduler
        self._speculation = speculation
        self._offload = offload
        self.prefill_budget = prefill_budget
        self._was_awaited = True  # whether the devices are known to have finished the last step

    def _step(self) -> None:
        self._speculation.update(self._scheduler.running)
        started = time.perf_counter()
        step = self._scheduler.schedule(self.prefill_budget.tokens, self._speculation.propose)
        if not self._was_awaited:
            self.prefill_budget.observe_wait(time.perf_counter() - started)
        if step.has_prompt or step.draft_tokens > _QUICK_DRAFT_TOKENS:
            self._output_buffer.flush()  # it holds events back on the guess that the next step is like the last

        output, seconds = self._execute(self._runner.submit, step.batch)

        self._speculation.observe(step, output, seconds)
        self._was_awaited = len(output.logits) > 0
        if step.has_prompt:
            self.prefill_budget.observe(step.cells, seconds, self._was_awaited)
        events = self._scheduler.update_from_output(step, output)
        self._output_buffer.add(events)
        if step.has_prompt or _ends_a_choice(events):  # a first token and a last one never wait
            self._output_buffer.flush()

    @property
    def is_idle(self) -> bool:
        return self._scheduler.idle

    @property
    def is_memory_released(self) -> bool:
        return self._offload.is_released

    def release_memory(self) -> None:
        self._offload.release(self.prefill_budget.prompt_token_s)

    def take_memory(self) -> None:
        self._offload.take()

    def flush_cache(self) -> None:
        self._offload.flush()

    def retract(self) -> None:
        self._scheduler.retract()

    def report_slots(self) -> list[SlotReport]:
        return [request.report(len(slot.keys)) for request, slot in self._scheduler.running.items()]

    def _add(self, work: Sequence[Request]) -> None:
        self._scheduler.waiting.extend(work)

    def _abort(self, id: int) -> None:
        self._scheduler.abort(id)

    def _open_ids(self) -> set[int]:
        return {request.id for request in self._scheduler.requests}


def _ends_a_choice(events: Sequence[tuple[int, Event]]) -> bool:
    return any(not isinstance(event, Step) or event.finish for _, event in events)
