"""The scheduler does continuous batching: it decides what each step computes, and updates the requests from its output.

There is no prefill or decode phase. Each token takes one cell of the KV pool, a request's slot holds the cells that are
computed or in flight, and each step spends a token budget on the rest. Steps are computed in order, so one may follow
another that has not ended: the next piece of a prompt, another group of streams, or further guesses for a lone stream.
"""

import collections
import math
from collections.abc import Mapping

from llmrun.engine.admission import Admission
from llmrun.engine.chunked_prefill import divide_budget
from llmrun.engine.kv.idle_cells import evict_idle_cells
from llmrun.engine.kv.keys import token_keys
from llmrun.engine.kv.prefix_cache import PrefixCache
from llmrun.engine.pipeline.policy import PipelinePolicy
from llmrun.engine.protocol import Event, Failed
from llmrun.engine.request import Request
from llmrun.engine.scheduled_step import Drafter, DraftLimits, Drafts, ScheduledStep
from llmrun.types.batch import StepOutput


class Scheduler:
    """Owns the open requests and the steps in flight. Only the decode thread calls it.

    Each step that `schedule` returns must be submitted at once, and come back to `update_from_output` in its turn.
    """

    def __init__(
        self,
        cache: PrefixCache,
        pipeline: PipelinePolicy,
        parallel: int,
        budget: int,
        checkpoints: bool,
        outputs: int = 0,
        attends_to_idle_cells: bool = False,
        is_on_cpu: bool = False,
    ) -> None:
        self._cache = cache
        self._pipeline = pipeline
        self._admission = Admission(cache, parallel, checkpoints)
        self.waiting = self._admission.waiting
        self.running = self._admission.running
        self._budget = budget  # the most cells in a step
        self._outputs = outputs  # the rows of logits in a step, if that is more than one for each request
        self._attends_to_idle_cells = attends_to_idle_cells
        self._is_on_cpu = is_on_cpu
        # A sliding-window model can undo its latest step, but a later one may reuse the cells that this takes.
        self._undoes_only_latest_step = checkpoints and not cache.needs_rollbacks
        self._in_flight: collections.deque[ScheduledStep] = collections.deque()
        self._counts_on_snapshots = False  # whether the latest step does, to undo its drafts
        self._steps = 0

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting]

    def abort(self, id: int) -> None:
        """Removes every choice of the request with that id, if there is one."""
        for request in self.requests:
            if request.id == id:
                self._remove(request)

    def retract(self) -> None:
        """Sends every running request back to the queue. No step may be in flight."""
        if self._in_flight:
            raise RuntimeError("Requests were retracted while a step was in flight.")
        while self.running:
            self._admission.preempt_youngest()

    def schedule(self, shared_budget: int, drafter: Drafter) -> ScheduledStep | None:
        """Decides on the next step. `shared_budget` caps a step that mixes a prompt with other requests.

        It returns None if the next must wait for one in flight, or if every request waits for an image to be encoded.
        """
        if not self._prepare_slots():
            return None
        streams, prompts = self._streams_and_prompts()
        if prompts:  # they keep the devices busy as it is, so nothing is drafted
            return self._prompt_step(streams, prompts, shared_budget)
        self._pipeline.end_prompts()
        if streams:
            return self._stream_step(streams, drafter)
        return self._guess_step(drafter) if len(self.running) == 1 else None

    def update_from_output(self, step: ScheduledStep, output: StepOutput) -> list[tuple[int, Event]]:
        """Hands each request its rows of logits, and returns the events that follow, each with its request's id.

        Wrong guesses leave the cache, and finished requests leave the scheduler. So do all choices of a request of
        which one has failed.
        """
        if not self._in_flight or step is not self._in_flight[0]:
            raise RuntimeError("An output came for a step that is not the oldest in flight.")
        self._in_flight.popleft()
        events: list[tuple[int, Event]] = []
        failed_ids = []
        end = 0
        for request, span in zip(step.requests, step.batch, strict=True):
            begin = end
            end += span.outputs
            if not (span.outputs and request in step.awaiting):
                continue
            own_events = request.update_from_logits(span, output.logits[begin:end], output.cuts[begin:end])
            for event in own_events:
                events.append((request.id, event))
                if isinstance(event, Failed):
                    failed_ids.append(request.id)
            if own_events:
                self._settle(request)
        for id in failed_ids:
            self.abort(id)
        return events

    def _settle(self, request: Request) -> None:
        """Brings a request's slot in line with the tokens that it has just drawn."""
        slot = self.running[request]
        last = len(request.keys) - 1
        is_guessed = len(slot.keys) > last and slot.keys[last] == request.keys[last]
        if not is_guessed:  # the last token has been drawn but not computed, so it has no cell yet
            self._disregard_in_flight(request)
            self._cache.drop_rejected(slot, last)
        if request.is_finished:
            self._remove(request)

    def _disregard_in_flight(self, request: Request) -> None:
        request.guesses.clear()
        for step in self._in_flight:
            step.awaiting.discard(request)

    def _remove(self, request: Request) -> None:
        self._disregard_in_flight(request)
        self._admission.remove(request)

    def _prepare_slots(self) -> bool:
        """Takes checkpoints, preempts and admits. It returns False if that must wait for a step in flight."""
        admission = self._admission
        if self._in_flight and not self._keep_guesses_undoable():
            return False
        for request, checkpoints in admission.checkpoints.items():
            if not request.guesses:
                checkpoints.take_if_due()
        while admission.is_overcommitted():
            if self._in_flight:
                return False
            admission.preempt_youngest()
        admission.admit()
        if self._attends_to_idle_cells and admission.has_running_changed:
            evict_idle_cells(self._cache, self._is_on_cpu)
        admission.has_running_changed = False
        return True

    def _keep_guesses_undoable(self) -> bool:
        """Makes sure that the guesses in flight can still be undone after another step, and tells whether they can."""
        if self._counts_on_snapshots:
            return False
        if not self._undoes_only_latest_step:
            return True
        return all(
            self._pipeline.decode_overlaps and self._cache.move_rollback(slot, len(request.keys))
            for request, slot in self.running.items()
            if request.guesses
        )

    def _streams_and_prompts(self) -> tuple[list[Request], dict[Request, int]]:
        """Returns the requests that lack one cell, longest waiting first, and those that lack more.

        Each of the latter comes with the most cells that it may get. The others await a step in flight, or an image.
        """
        streams = []
        prompts = {}
        for request, slot in self.running.items():
            end = len(request.keys)
            if end - len(slot.keys) == 1:
                streams.append(request)
            elif end > len(slot.keys):
                if checkpoints := self._admission.checkpoints.get(request):
                    end = checkpoints.next_stop(end)
                if request.images:
                    end = request.images.span_end(len(slot.keys), end)
                if end > len(slot.keys):
                    prompts[request] = end - len(slot.keys)
        streams.sort(key=lambda request: request.last_step)
        return streams, prompts

    def _prompt_step(
        self, streams: list[Request], prompts: Mapping[Request, int], shared_budget: int
    ) -> ScheduledStep | None:
        is_alone = len(self.running) == 1
        budget = self._budget
        if is_alone or self._pipeline.decode_overlaps:  # a shared step is likely to have outputs
            backlog = sum(len(request.keys) - len(self.running[request].keys) for request in prompts)
            budget = self._pipeline.piece_tokens(backlog, max(len(each.keys) for each in prompts), budget)
        if len(self._in_flight) >= self._pipeline.prompt_depth(budget):
            return None
        if whole := next(filter(self._needs_whole_span, prompts), None):
            counts = dict.fromkeys(streams[: self._budget - prompts[whole]], 1) | {whole: prompts[whole]}
        else:
            counts = divide_budget(streams, prompts, budget, min(budget, shared_budget), is_alone)
        self._limit_scoring(counts)
        return self._make_step(counts, drafts={})

    def _needs_whole_span(self, request: Request) -> bool:
        return request.images is not None and request.images.needs_whole_span(len(self.running[request].keys))

    def _limit_scoring(self, counts: dict[Request, int]) -> None:
        """A request that scores its prompt needs a row of logits for every cell, so such requests share the rows."""
        scoring = [request for request in counts if request.is_scoring]
        spare_rows = max(0, self._outputs - len(counts))
        for request in scoring:
            counts[request] = min(counts[request], 1 + spare_rows // len(scoring))

    def _stream_step(self, streams: list[Request], drafter: Drafter) -> ScheduledStep | None:
        """Returns a step for one group of streams. With one group, they wait for each other, and so join up."""
        groups = self._pipeline.groups(len(self.running))
        if self._in_flight and sum(bool(step.awaiting) and not step.has_prompt for step in self._in_flight) >= groups:
            return None
        del streams[min(self._budget, math.ceil(len(self.running) / groups)) :]
        self._cache.make_room(len(streams))  # already, since Gemma 4's head looks for free cells in the model's pool
        limits = self._draft_limits(streams, groups)
        proposed = drafter.propose(streams, limits)
        drafts: Drafts = {
            each: draft for each, draft in proposed.items() if draft and not self._passes_checkpoint(each)
        }
        counts_on_snapshots = False
        if drafts and self._cache.needs_rollbacks:
            drafts, counts_on_snapshots = self._undoable(streams, drafts, limits)
        return self._make_step(dict.fromkeys(streams, 1), drafts, counts_on_snapshots)

    def _draft_limits(self, streams: list[Request], groups: int) -> DraftLimits:
        """A recurrent model undoes a draft by its snapshots, which last until the next step, or else by a copy."""
        room = self._admission.spare_cells(at_most=self._budget - len(streams))
        if not self._cache.needs_rollbacks:
            return DraftLimits(room, self._may_chain())
        pool = self._cache.pool
        snapshots = pool.snapshots if groups == 1 else 0
        is_quick = all(pool.is_quick_to_copy(self.running[request]) for request in streams)
        can_copy = is_quick and len(self._cache.free_for_rollbacks()) >= len(streams)
        if not snapshots:
            return DraftLimits(room if can_copy else 0)
        # Drafts of different lengths would also take a pass over the weights each.
        return DraftLimits(room, snapshots=snapshots, needs_snapshots=len(streams) > 1 or not can_copy)

    def _undoable(self, streams: list[Request], drafts: Drafts, limits: DraftLimits) -> tuple[Drafts, bool]:
        """Returns the drafts that a recurrent model can undo, and whether it will do so by its snapshots."""
        shortest = min(len(drafts.get(request, ())) for request in streams)
        if limits.needs_snapshots or 0 < shortest <= limits.snapshots:
            length = min(shortest, limits.snapshots)
            return {request: draft[:length] for request, draft in drafts.items()}, length > 0
        return {each: draft for each, draft in drafts.items() if self._cache.save_rollback(self.running[each])}, False

    def _may_chain(self) -> bool:
        """Tells whether further guesses could follow a stream's step, and be undone, on a model without states."""
        if len(self.running) > 1 or not self._pipeline.decode_overlaps:
            return False
        return not self._undoes_only_latest_step or self._cache.unneeded_slot() is not None

    def _guess_step(self, drafter: Drafter) -> ScheduledStep | None:
        """Returns a step of guesses that go on from the lone request's steps in flight, where they can be undone."""
        ((request, slot),) = self.running.items()
        if len(slot.keys) < len(request.keys):  # it waits for an image
            return None
        draft = drafter.extend(request, self._admission.spare_cells(at_most=self._budget), len(self._in_flight))
        if not draft or (self._undoes_only_latest_step and not self._cache.move_rollback(slot, len(request.keys))):
            return None
        return self._make_step({request: 0}, {request: draft})

    def _passes_checkpoint(self, request: Request) -> bool:
        """Tells whether a draft would take the request past the place of a checkpoint."""
        checkpoints = self._admission.checkpoints.get(request)
        end = len(request.keys) + 1
        return bool(checkpoints and checkpoints.next_stop(end) < end)

    def _make_step(
        self, counts: Mapping[Request, int], drafts: Drafts, counts_on_snapshots: bool = False
    ) -> ScheduledStep:
        self._counts_on_snapshots = counts_on_snapshots
        draft_tokens = sum(map(len, drafts.values()))
        cells = sum(counts.values()) + draft_tokens
        self._cache.make_room(cells)
        self._steps += 1
        batch = []
        has_prompt = False
        for request, count in counts.items():
            slot = self.running[request]
            start = len(slot.keys)
            draft = drafts.get(request, ())
            span = request.span(slot.sequence, start, start + count, draft)
            batch.append(span)
            request.last_step = self._steps
            self._cache.pool.extend(slot, request.keys[start : start + count])
            if draft:
                self._cache.pool.extend(slot, token_keys(draft))
            if len(span.inputs) > span.outputs or not request.has_output:
                has_prompt = True
        step = ScheduledStep(batch, list(counts), set(counts), cells, draft_tokens, has_prompt)
        self._in_flight.append(step)
        return step
