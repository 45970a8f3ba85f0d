"""The scheduler does continuous batching: it decides what each step computes, and updates the requests from its output.

There is no prefill or decode phase. Each token takes one cell of the KV pool, a request's slot holds the cells computed
so far, and each step spends a token budget on the rest. A preempted request just loses its slot, and later finds in the
prefix cache what is left of it.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from llmrun.engine.chunked_prefill import divide_budget
from llmrun.engine.kv.checkpoints import Checkpoints
from llmrun.engine.kv.idle_cells import evict_idle_cells
from llmrun.engine.kv.keys import Keys, common_prefix, token_keys
from llmrun.engine.kv.prefix_cache import Match, PrefixCache
from llmrun.engine.kv.slot import Slot
from llmrun.engine.protocol import Event, Failed
from llmrun.engine.request import Request
from llmrun.types.batch import Batch, StepOutput

# Room to grow that each running request must have before another joins, lest that one be preempted at once.
_HEADROOM_CELLS = 16
# A request waits for a running one to compute their common prefix, if that saves it at least this many cells.
_WORTH_A_WAIT_CELLS = 16

Drafts = Mapping[Request, Sequence[int]]
Propose = Callable[[Sequence[Request], int], Drafts]
"""Gives drafts for a step's requests, of at most that many tokens in all."""


class ScheduledStep(NamedTuple):
    """A step that the scheduler has decided on, and has already entered in the prefix cache."""

    batch: Batch
    requests: Sequence[Request]  # one for each span
    drafts: Drafts  # each is the end of its request's span
    cells: int  # of all spans
    draft_tokens: int
    has_prompt: bool  # whether any span reads a prompt, or leads to its request's first token


class Scheduler:
    """Owns the waiting and the running requests. Only the decode thread calls it.

    Each `schedule` is followed by an `update_from_output` for that step, with no other call between the two.
    No request may be longer than the cache has cells. So the oldest can always run, and all finish.
    """

    def __init__(
        self,
        cache: PrefixCache,
        parallel: int,
        budget: int,
        checkpoints: bool,
        outputs: int = 0,
        wants_hidden: bool = False,
        attends_to_idle_cells: bool = False,
    ) -> None:
        self._cache = cache
        self._parallel = parallel  # the most requests that run at once
        self._budget = budget  # the most cells in a step
        self._takes_checkpoints = checkpoints
        self._outputs = outputs  # the rows of logits in a step, if that is more than one for each request
        self._wants_hidden = wants_hidden  # whether a proposer reads the hidden rows of every span
        self._attends_to_idle_cells = attends_to_idle_cells
        self._has_running_changed = False  # since the last step
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, Slot] = {}  # oldest first
        self._checkpoints: dict[Request, Checkpoints] = {}
        self._followers: set[Request] = set()  # they wait for a running request to compute their prefix
        self._in_flight: ScheduledStep | None = None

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
        """Sends every running request back to the queue."""
        while self.running:
            self._preempt_youngest()

    def schedule(self, shared_budget: int, propose: Propose) -> ScheduledStep:
        """Decides on the next step. `shared_budget` caps a step that mixes a prompt with other requests."""
        if self._in_flight:
            raise RuntimeError("A step was scheduled before the output of the one in flight was taken.")
        for checkpoints in self._checkpoints.values():
            checkpoints.take_if_due()
        while self._is_overcommitted():
            self._preempt_youngest()
        self._admit()
        if self._attends_to_idle_cells and self._has_running_changed:
            evict_idle_cells(self._cache)
        self._has_running_changed = False

        streams, prompts = self._streams_and_prompts()
        if prompts:  # they keep the devices busy as it is, so nothing is drafted
            counts = divide_budget(streams, prompts, self._budget, min(self._budget, shared_budget))
            self._limit_scoring(counts)
            drafts: Drafts = {}
        else:
            del streams[self._budget :]
            counts = dict.fromkeys(streams, 1)
            drafts = self._drafts(streams, propose)
        self._in_flight = self._make_step(counts, drafts)
        return self._in_flight

    def update_from_output(self, step: ScheduledStep, output: StepOutput) -> list[tuple[int, Event]]:
        """Hands each request its rows of logits, and returns the events that follow, each with its request's id.

        Rejected draft tokens leave the cache, and finished requests leave the scheduler. So do all choices of a
        request of which one has failed.
        """
        if step is not self._in_flight:
            raise RuntimeError("An output came for a step that is not the one in flight.")
        self._in_flight = None
        events: list[tuple[int, Event]] = []
        failed_ids = []
        end = 0
        for request, span in zip(step.requests, step.batch, strict=True):
            if not span.outputs:
                continue
            begin = end
            end += span.outputs
            draft = step.drafts.get(request, ())
            for event in request.update_from_logits(span.start, output.logits[begin:end], draft):
                events.append((request.id, event))
                if isinstance(event, Failed):
                    failed_ids.append(request.id)
            if draft:
                # The request's last token has been drawn but not computed, so it has no cell yet.
                self._cache.drop_rejected(self.running[request], len(request.keys) - 1)
            if request.is_finished:
                self._remove(request)
        for id in failed_ids:
            self.abort(id)
        return events

    def _streams_and_prompts(self) -> tuple[list[Request], dict[Request, int]]:
        """Returns the running requests that lack one cell, and the others with the most cells that each may get."""
        streams = []
        prompts = {}
        for request, slot in self.running.items():
            end = len(request.keys)
            if end - len(slot.keys) == 1:
                streams.append(request)
                continue
            if checkpoints := self._checkpoints.get(request):
                end = checkpoints.next_stop(end)
            prompts[request] = end - len(slot.keys)
        return streams, prompts

    def _limit_scoring(self, counts: dict[Request, int]) -> None:
        """A request that scores its prompt needs a row of logits for every cell, so such requests share the rows."""
        scoring = [request for request in counts if request.is_scoring]
        spare_rows = max(0, self._outputs - len(counts))
        for request in scoring:
            counts[request] = min(counts[request], 1 + spare_rows // len(scoring))

    def _drafts(self, streams: list[Request], propose: Propose) -> Drafts:
        """Asks for as many draft tokens as the step and the pool have room for."""
        capacity = self._cache.pool.capacity
        room = self._budget - len(streams)
        if self._cells_if_unshared() + room > capacity:
            room = min(room, capacity - self._committed_cells())
        if self._cache.needs_rollbacks and len(self._cache.free_for_rollbacks()) < len(streams):
            room = 0
        drafts = {}
        for request, draft in propose(streams, room).items():
            if draft and self._prepare_rollback(request):
                drafts[request] = draft
        return drafts

    def _prepare_rollback(self, request: Request) -> bool:
        """Makes sure that a draft can be undone, and returns False if it can't or would pass a checkpoint."""
        checkpoints = self._checkpoints.get(request)
        if not checkpoints:
            return True
        end = len(request.keys) + 1
        if checkpoints.next_stop(end) < end:
            return False
        return not self._cache.needs_rollbacks or self._cache.save_rollback(self.running[request])

    def _make_step(self, counts: Mapping[Request, int], drafts: Drafts) -> ScheduledStep:
        draft_tokens = sum(map(len, drafts.values()))
        cells = sum(counts.values()) + draft_tokens
        self._cache.make_room(cells)
        batch = []
        has_prompt = False
        for request, count in counts.items():
            slot = self.running[request]
            start = len(slot.keys)
            draft = drafts.get(request, ())
            span = request.span(slot.sequence, start, start + count, draft, self._wants_hidden)
            batch.append(span)
            self._cache.pool.extend(slot, request.keys[start : start + count])
            if draft:
                self._cache.pool.extend(slot, token_keys(draft))
            if len(span.inputs) > span.outputs or not request.has_output:
                has_prompt = True
        return ScheduledStep(batch, list(counts), drafts, cells, draft_tokens, has_prompt)

    def _admit(self) -> None:
        """Starts waiting requests in their order, while there are sequences and cells for them.

        A follower stays at the head of the queue. Others may pass it, but leave it its place among the running.
        """
        earlier_followers = self._followers
        self._followers = set()
        index = 0
        while index < len(self.waiting) and len(self.running) + index < self._parallel:
            request = self.waiting[index]
            # The last cell must be computed in any case, for its logits.
            wanted = request.keys[:-1] if request.may_reuse else token_keys()
            match = self._cache.match(wanted)
            # A request that has begun to wait goes on waiting for as long as that gains it anything.
            least_gain = 1 if request in earlier_followers else min(_WORTH_A_WAIT_CELLS, len(wanted) - match.length)
            if self._find_leader(wanted, match.length + max(1, least_gain)):
                self._followers.add(request)
                index += 1
            elif self._has_room_for(request, match):
                del self.waiting[index]
                self._start(request, match)
            else:
                return

    def _find_leader(self, wanted: Keys, least_length: int) -> bool:
        """Looks for a running request that is about to compute at least that long a prefix of `wanted`.

        The one that it finds is told to take a checkpoint where the two part.
        """
        for leader, slot in self.running.items():
            common = common_prefix(leader.keys, wanted)
            if common >= least_length and common > len(slot.keys):
                if leader in self._checkpoints:
                    self._checkpoints[leader].add_branch(common)
                return True
        return False

    def _has_room_for(self, request: Request, match: Match) -> bool:
        needed = len(request.keys) - self._cache.held_by(match, list(self.running.values()))
        headroom = len(self.running) * _HEADROOM_CELLS
        return self._committed_cells() + needed + headroom <= self._cache.pool.capacity

    def _start(self, request: Request, match: Match) -> None:
        slot = self._cache.acquire(match)
        self.running[request] = slot
        self._has_running_changed = True
        request.start(len(slot.keys))
        if self._takes_checkpoints:
            checkpoints = Checkpoints(self._cache, slot, request.prompt_length, len(request.keys), match.longest_seen)
            checkpoints.take_if_due()
            self._checkpoints[request] = checkpoints

    def _is_overcommitted(self) -> bool:
        capacity = self._cache.pool.capacity
        return self._cells_if_unshared() > capacity and self._committed_cells() > capacity

    def _cells_if_unshared(self) -> int:
        """Returns a bound on `_committed_cells` that is far quicker to work out."""
        cells = 0
        for request in self.running:
            cells += len(request.keys)
        return cells

    def _committed_cells(self) -> int:
        """Counts the cells that the running requests have or are about to need."""
        gaps = sum(len(request.keys) - len(slot.keys) for request, slot in self.running.items())
        return self._cache.pool.cells_of(list(self.running.values())) + gaps

    def _preempt_youngest(self) -> None:
        youngest = next(reversed(self.running))
        self._remove(youngest)
        self.waiting.appendleft(youngest)

    def _remove(self, request: Request) -> None:
        if request in self.running:
            self._cache.release(self.running.pop(request))
            self._checkpoints.pop(request, None)
            self._has_running_changed = True
        else:
            self.waiting.remove(request)
