"""Decides what each step computes. It touches no tensor.

There is no prefill or decode phase. A request has tokens, its slot holds the KV of some of them, and a step spends
a budget on closing the gaps. A preempted request just loses its slot, and finds in the cache what is left of it.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from llmrun.engine.kv.checkpoints import Checkpoints
from llmrun.engine.kv.prefix_cache import PrefixCache, Slot, Tokens, common_prefix
from llmrun.types.batch import Span

# Room to grow that each running request must have before another joins, lest that one be preempted at once.
_HEADROOM_TOKENS = 16
_WORTH_A_WAIT_TOKENS = 16  # that another request is about to compute


class Schedulable(Protocol):
    tokens: Tokens
    may_reuse: bool

    @property
    def is_streaming(self) -> bool: ...
    @property
    def is_scoring(self) -> bool: ...
    def start(self, cached_tokens: int) -> None: ...


R = TypeVar("R", bound=Schedulable)
Propose = Callable[[Sequence[R], int], Mapping[R, Sequence[int]]]
"""Gives drafts for a step's requests, of at most that many tokens in all."""


class Scheduler(Generic[R]):
    def __init__(self, cache: PrefixCache, parallel: int, budget: int, checkpoints: bool, outputs: int = 0) -> None:
        """No request may have more tokens than the cache has cells. Then the oldest can always run, and all finish."""
        self._cache, self._parallel, self._budget, self._takes_checkpoints = cache, parallel, budget, checkpoints
        self._outputs = outputs  # rows of logits in a step, if that is more than one for each request
        self.waiting: collections.deque[R] = collections.deque()
        self.running: dict[R, Slot] = {}  # oldest first
        self._checkpoints: dict[R, Checkpoints] = {}
        self._followers: set[R] = set()

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    @property
    def requests(self) -> list[R]:
        return [*self.running, *self.waiting]

    def remove(self, request: R) -> None:
        if request in self.running:
            self._cache.release(self.running.pop(request))
            self._checkpoints.pop(request, None)
        else:
            self.waiting.remove(request)

    def retract(self) -> None:
        """Sends every running request back to the queue."""
        while self.running:
            self._preempt_youngest()

    def schedule(self, shared_budget: int, propose: Propose[R]) -> list[tuple[R, Span]]:
        """The next step, already entered in the cache. The caller must run it, and `settle` those with drafts.

        `shared_budget` limits a step in which a prompt has company.
        """
        for checkpoints in self._checkpoints.values():
            checkpoints.take_if_due()
        capacity = self._cache.capacity
        while sum(len(request.tokens) for request in self.running) > capacity and self._committed() > capacity:
            self._preempt_youngest()
        self._admit()
        counts = self._share_out(min(self._budget, shared_budget))
        spare_rows = max(0, self._outputs - len(counts))
        if scoring := [request for request in counts if request.is_scoring]:
            counts |= {request: min(counts[request], 1 + spare_rows // len(scoring)) for request in scoring}
        drafts = self._drafts(list(counts), propose)
        self._cache.make_room(sum(counts.values()) + sum(map(len, drafts.values())))
        step = []
        for request, count in counts.items():
            slot = self.running[request]
            start, draft = len(slot.tokens), drafts.get(request, ())
            tokens = request.tokens[start : start + count]
            tokens.extend(draft)
            self._cache.extend(slot, tokens)
            outputs = count if request.is_scoring else (start + count == len(request.tokens)) + len(draft)
            step.append((request, Span(slot.sequence, start, tokens, outputs)))
        return step

    def settle(self, request: R) -> None:
        """Drops what it has not accepted of its draft."""
        self._cache.settle(self.running[request], len(request.tokens) - 1)

    def _drafts(self, requests: list[R], propose: Propose[R]) -> dict[R, Sequence[int]]:
        """None beside a prompt, which keeps the devices busy as it is."""
        if any(self._gap(request) > 1 for request in self.running):
            return {}
        capacity, room = self._cache.capacity, self._budget - len(requests)
        if sum(len(request.tokens) for request in self.running) + room > capacity:
            room = min(room, capacity - self._committed())
        if self._takes_checkpoints and len(self._cache.free_for_marks()) < len(requests):
            room = 0
        return {
            request: draft for request, draft in propose(requests, room).items() if draft and self._can_undo(request)
        }

    def _can_undo(self, request: R) -> bool:
        if not (checkpoints := self._checkpoints.get(request)):
            return True
        end = len(request.tokens) + 1
        return checkpoints.next_stop(end) == end and self._cache.mark(self.running[request])

    def _gap(self, request: R) -> int:
        return len(request.tokens) - len(self.running[request].tokens)

    def _committed(self) -> int:
        """The cells that the running requests have or are about to need."""
        return self._cache.cells_of(list(self.running.values())) + sum(map(self._gap, self.running))

    def _preempt_youngest(self) -> None:
        youngest = next(reversed(self.running))
        self.remove(youngest)
        self.waiting.appendleft(youngest)

    def _admit(self) -> None:
        # Followers stay at the head of the queue, and keep their places among the running.
        followed, self._followers = self._followers, set()
        while (at := len(self._followers)) < len(self.waiting) and len(self.running) + at < self._parallel:
            request = self.waiting[at]
            # The last token must be computed in any case, for its logits.
            wanted = request.tokens[: -1 if request.may_reuse else 0]
            match = self._cache.match(wanted)
            worth_a_wait = 1 if request in followed else min(_WORTH_A_WAIT_TOKENS, len(wanted) - match.length)
            if self._follows_another(wanted, match.length + max(1, worth_a_wait)):
                self._followers.add(request)
                continue
            needed = len(request.tokens) - self._cache.held_by(match, list(self.running.values()))
            if self._committed() + needed + len(self.running) * _HEADROOM_TOKENS > self._cache.capacity:
                return
            del self.waiting[at]
            slot = self.running[request] = self._cache.acquire(match)
            request.start(len(slot.tokens))
            if self._takes_checkpoints:
                self._checkpoints[request] = Checkpoints(self._cache, slot, len(request.tokens), match.seen)
                self._checkpoints[request].take_if_due()

    def _follows_another(self, wanted: Tokens, worthwhile: int) -> bool:
        """Whether to wait for a running request to compute what the two have in common, if it is that long."""
        for leader, slot in self.running.items():
            common = common_prefix(leader.tokens, wanted)
            if common >= worthwhile and common > len(slot.tokens):
                if leader in self._checkpoints:
                    self._checkpoints[leader].add_branch(common)
                return True
        return False

    def _share_out(self, shared_budget: int) -> dict[R, int]:
        """How many tokens of each request the step computes."""
        streams = [request for request in self.running if self._gap(request) == 1]
        gaps = {request: self._span_limit(request) for request in self.running if self._gap(request) > 1}
        if not gaps:
            return dict.fromkeys(streams[: self._budget], 1)
        if len(self.running) == 1:
            # A lone prompt has its odd-sized piece first. Over RPC, a step of a new size waits for every worker to
            # answer questions about it, which in any later piece would keep the workers from overlapping.
            return {request: (gap - 1) % self._budget + 1 for request, gap in gaps.items()}

        # Requests that came together start together. Spread out, they would end so too, in many part-filled steps.
        if sum(gaps.values()) + len(streams) <= self._budget and not any(each.is_streaming for each in streams):
            return dict.fromkeys(streams, 1) | gaps

        # Streams go first, but leave prompts half the step. The oldest prompt is sure of half of that, and yields the
        # rest to those that are far shorter.
        left = max(shared_budget - len(streams), shared_budget // 2)
        counts = dict.fromkeys(streams[: self._budget - left], 1)
        oldest = next(iter(gaps))
        reserved = min(gaps[oldest], -(-left // 2))
        for request in sorted(gaps, key=lambda each: gaps[each] * (1 if each is oldest else 2)):
            reserved *= request is not oldest
            if count := min(gaps[request], left - reserved):
                counts[request] = count
                left -= count
        return counts

    def _span_limit(self, request: R) -> int:
        end, checkpoints = len(request.tokens), self._checkpoints.get(request)
        return (checkpoints.next_stop(end) if checkpoints else end) - len(self.running[request].tokens)
