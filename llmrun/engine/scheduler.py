"""Decides what each step computes. It touches no tensor.

There is no prefill or decode phase. A request has tokens, its slot holds the KV of some of them, and a step spends
a budget on closing the gaps. A preempted request just loses its slot, and finds in the cache what is left of it.
"""

import collections
from typing import Generic, Protocol, TypeVar

from llmrun.engine.cache import Cache, Slot
from llmrun.span import Span

# Room to grow that each running request must have before another joins, lest that one be preempted at once.
_HEADROOM_TOKENS = 16


class Schedulable(Protocol):
    tokens: list[int]
    may_reuse: bool

    def start(self, cached_tokens: int) -> None: ...


R = TypeVar("R", bound=Schedulable)


class Scheduler(Generic[R]):
    def __init__(self, cache: Cache, capacity: int, budget: int) -> None:
        """No request may have more than `capacity` tokens. Then the oldest can always run, and so all finish."""
        self._cache, self._capacity, self._budget = cache, capacity, budget
        self.waiting: collections.deque[R] = collections.deque()
        self.running: dict[R, Slot] = {}  # oldest first

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    def add(self, request: R) -> None:
        self.waiting.append(request)

    def remove(self, request: R) -> None:
        if request in self.running:
            self._cache.release(self.running.pop(request))
        else:
            self.waiting.remove(request)

    def schedule(self) -> list[tuple[R, Span]]:
        """The next step, already entered in the cache. The caller must run it."""
        needed = sum(len(request.tokens) for request in self.running)
        while needed > self._capacity:
            youngest = next(reversed(self.running))
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            needed -= len(youngest.tokens)
        while self.waiting and self._has_room(needed + len(self.waiting[0].tokens)):
            request = self.waiting.popleft()
            # The last token must be computed in any case, for its logits.
            slot = self.running[request] = self._cache.acquire(request.tokens[:-1] if request.may_reuse else [])
            request.start(len(slot.tokens))
            needed += len(request.tokens)
        self._cache.shrink_idle(self._capacity - needed)
        return self._spend_budget()

    def _has_room(self, needed: int) -> bool:
        running = len(self.running)
        return running < len(self._cache.slots) and needed + running * _HEADROOM_TOKENS <= self._capacity

    def _spend_budget(self) -> list[tuple[R, Span]]:
        step, budget = [], self._budget
        # Streams that lack one token go first, so that a long prompt takes only what they leave.
        for request, slot in sorted(
            self.running.items(), key=lambda item: len(item[0].tokens) - len(item[1].tokens) > 1
        ):
            start = len(slot.tokens)
            # A lone prompt has its odd-sized piece first. Over RPC, a step of a new size waits for every worker to
            # answer questions about it, which in any later piece would keep the workers from overlapping.
            count = (len(request.tokens) - start - 1) % budget + 1 if len(self.running) == 1 else budget
            tokens = request.tokens[start : start + count]
            slot.tokens += tokens
            step.append((request, Span(slot.sequence, start, tokens, len(slot.tokens) == len(request.tokens))))
            budget -= len(tokens)
            if not budget:
                break
        return step
