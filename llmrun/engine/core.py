"""This is the decode loop of a model that writes text. It schedules steps, submits them, and updates the requests."""

import collections
import time
from collections.abc import Sequence
from typing import NamedTuple

from llmrun.engine.kv.disk_saver import DiskSaver
from llmrun.engine.kv.offload import KVOffload
from llmrun.engine.loop import EngineLoop
from llmrun.engine.model_runner import ModelRunner
from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.pipeline.policy import PipelinePolicy
from llmrun.engine.prefill_budget import PrefillBudget
from llmrun.engine.protocol import Event, SlotReport, Step
from llmrun.engine.request import Request
from llmrun.engine.scheduled_step import ScheduledStep
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.policy import SpeculationPolicy
from llmrun.engine.vision.encoder import EncodeJob, ImageEncoder, ImageError
from llmrun.types.batch import StepHandle, StepOutput

_QUICK_DRAFT_TOKENS = 8  # a step with more may take far longer than a plain one
_IDLE_S = 1.0  # before prefixes go to the disk. A request that comes sooner would have to wait for the copy.
_DISK_POLL_S = 0.02


class _InFlight(NamedTuple):
    step: ScheduledStep
    handle: StepHandle
    submitted_at: float


class EngineCore(EngineLoop[Sequence[Request]]):
    """The loop that generates. Its unit of work is a request's choices.

    Outputs are taken in the order of their steps. A step whose handle is ready at once, as on one machine, is finished
    before the next is scheduled.
    """

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        speculation: SpeculationPolicy,
        pipeline: PipelinePolicy,
        offload: KVOffload,
        output_buffer: OutputBuffer,
        prefill_budget: PrefillBudget,
        saver: DiskSaver | None = None,
        encoder: ImageEncoder | None = None,
    ) -> None:
        super().__init__(output_buffer)
        self._runner = runner
        self._scheduler = scheduler
        self._speculation = speculation
        self._pipeline = pipeline
        self._offload = offload
        self.prefill_budget = prefill_budget
        self._saver = saver
        self._encoder = encoder
        self._last_step_at = 0.0
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        self._was_awaited = True  # whether the devices are known to have finished the last step

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight) or super().has_work

    def drain(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def _idle(self) -> None:
        if not (self._saver and self._saver.is_due):
            self._wait_for_message()
            return
        self._output_buffer.flush()
        if not self._take_message(max(_DISK_POLL_S, self._last_step_at + _IDLE_S - time.perf_counter())):
            self._saver.advance()

    def _quit(self) -> None:
        if self._saver and self._saver.is_due:
            self.drain()
            self._saver.finish()
        super()._quit()

    def _step(self) -> None:
        has_advanced = self._advance()
        if self._encoder and (job := self._encoder.next_job(self._scheduler.running)):
            self._encode(self._encoder, job)
        elif not has_advanced:
            self._wait_for_step()

    def _advance(self) -> bool:
        """Submits a step, or finishes one, or both. It tells whether it could without waiting."""
        if not self._is_oldest_ready and not self._submit_next():
            return False
        if self._is_oldest_ready:
            self._finish_oldest()
        return True

    def _encode(self, encoder: ImageEncoder, job: EncodeJob) -> None:
        """Encodes a chunk of an image. After each slice of that, steps get as much time as the slice took."""
        self._output_buffer.flush()
        slice_started_at = time.perf_counter()
        encoding_s = 0.0
        owed_s = 0.0  # to the steps. It is negative after a step that overran its turn.

        def between_slices() -> bool:
            nonlocal slice_started_at, encoding_s, owed_s
            now = time.perf_counter()
            encoding_s += now - slice_started_at
            turn_ends_at = now + owed_s + (now - slice_started_at)
            self._step_until(turn_ends_at)
            slice_started_at = time.perf_counter()
            owed_s = min(0, turn_ends_at - slice_started_at)
            return self._may_step and job.request_id in self._open_ids()

        try:
            if encoder.encode(job, between_slices) and self._saver:
                encoding_s += time.perf_counter() - slice_started_at
                self._saver.note_encoded(job.chunk.end - job.chunk.start, encoding_s)
        except ImageError as error:  # any other is a step's, and ends the engine as it does elsewhere
            self._fail({job.request_id}, error.cause)

    def _step_until(self, deadline: float) -> None:
        """Takes messages, and runs steps until that time or until none can run. It waits only for streams' steps."""
        self.take_messages()
        while self._may_step and (left_s := deadline - time.perf_counter()) > 0:
            if not self._advance():
                if not any(each.step.awaiting and not each.step.has_prompt for each in self._in_flight):
                    break
                self._in_flight[0].handle.when_ready(self.wake)
                self._take_message(left_s)
            self.take_messages()
        self._output_buffer.flush()

    @property
    def _may_step(self) -> bool:
        return self.has_work and not (self.paused or self._has_quit or self.is_memory_released)

    @property
    def _is_oldest_ready(self) -> bool:
        return bool(self._in_flight) and self._in_flight[0].handle.is_ready

    def _submit_next(self) -> bool:
        """Submits a step, unless there is none until another has ended. It tells whether it did."""
        self._speculation.update(self._scheduler.running)
        started = time.perf_counter()
        step = self._scheduler.schedule(self.prefill_budget.tokens, self._speculation)
        if not step:
            return False
        if not self._was_awaited:
            self.prefill_budget.observe_wait(time.perf_counter() - started)
        if step.has_prompt or step.draft_tokens > _QUICK_DRAFT_TOKENS:
            self._output_buffer.flush()  # it holds events back on the guess that the next step is like the last
        submitted_at = time.perf_counter()
        self._in_flight.append(_InFlight(step, self._runner.submit(step.batch), submitted_at))
        self._speculation.prepare()
        return True

    def _wait_for_step(self) -> None:
        """Waits until the oldest step has ended or a message has come, which may bring pixels or a request."""
        if self._in_flight:
            self._in_flight[0].handle.when_ready(self.wake)
        self._wait_for_message(self._output_buffer.time_left_s)

    def _finish_oldest(self) -> None:
        step, handle, submitted_at = self._in_flight.popleft()
        output = handle.borrow()
        self._last_step_at = time.perf_counter()
        self._observe(step, output, self._last_step_at - submitted_at)
        if self._saver:
            self._saver.note_step(step.cells)
        events = self._scheduler.update_from_output(step, output)
        self._output_buffer.add(events)
        if step.has_prompt or _ends_a_choice(events):  # a first token and a last one never wait
            self._output_buffer.flush()

    def _observe(self, step: ScheduledStep, output: StepOutput, elapsed_s: float) -> None:
        """Tells the policies what a step cost. Its own timing, where it has one, leaves out its wait for others."""
        timing = output.timing
        seconds = timing.latency_s if timing else elapsed_s
        self._speculation.observe(step, seconds)
        self._was_awaited = bool(timing) or len(output.logits) > 0
        if step.has_prompt:
            self.prefill_budget.observe(step.cells, seconds, self._was_awaited, timing.stages if timing else 1)
        if timing and not step.has_prompt:
            self._pipeline.observe_decode(step.cells, timing)
        elif timing and not len(output.logits):
            self._pipeline.observe_prompt(step.cells, timing)

    @property
    def is_idle(self) -> bool:
        return self._scheduler.idle

    @property
    def is_memory_released(self) -> bool:
        return self._offload.is_released

    def release_memory(self) -> None:
        if self._saver:
            self._saver.finish()
        if self._encoder:
            self._encoder.release_memory()
        self._offload.release(self.prefill_budget.prompt_token_s)

    def take_memory(self) -> None:
        self._offload.take()

    def flush_cache(self) -> None:
        self._offload.flush()
        if self._encoder:
            self._encoder.flush()
        if self._saver:
            self._saver.flush()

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
