"""Keeps the running requests within the KV pool: it starts waiting ones while there is room, and preempts others.

A preempted request just loses its slot, and later finds in the prefix cache what is left of it.
"""

import collections

from llmrun.engine.kv.checkpoints import Checkpoints
from llmrun.engine.kv.keys import Keys, common_prefix, token_keys
from llmrun.engine.kv.prefix_cache import Match, PrefixCache
from llmrun.engine.kv.slot import Slot
from llmrun.engine.request import Request

# Room to grow that each running request must have before another joins, lest that one be preempted at once.
_HEADROOM_CELLS = 16
# A request waits for a running one to compute their common prefix, if that saves it at least this many cells.
_WORTH_A_WAIT_CELLS = 16


class Admission:
    """Owns the waiting requests, and the running ones with their slots and checkpoints. Only the scheduler changes it.

    No request may be longer than the cache has cells. So the oldest can always run, and all finish.
    """

    def __init__(self, cache: PrefixCache, parallel: int, takes_checkpoints: bool) -> None:
        self._cache = cache
        self._parallel = parallel  # the most requests that run at once
        self._takes_checkpoints = takes_checkpoints
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, Slot] = {}  # oldest first
        self.checkpoints: dict[Request, Checkpoints] = {}
        self.has_running_changed = False  # until the scheduler clears it
        self._followers: set[Request] = set()  # they wait for a running request to compute their prefix

    def admit(self) -> None:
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

    def is_overcommitted(self) -> bool:
        """Tells whether the running requests have or are about to need more cells than the pool has."""
        return self.spare_cells(at_most=0) < 0

    def spare_cells(self, at_most: int) -> int:
        """Counts the cells that the running requests neither have nor are about to need."""
        capacity = self._cache.pool.capacity
        if_unshared = 0  # a bound that is far quicker to work out
        for request in self.running:
            if_unshared += len(request.keys) + len(request.guesses)
        if if_unshared + at_most <= capacity:
            return at_most
        gaps = sum(max(0, len(request.keys) - len(slot.keys)) for request, slot in self.running.items())
        return min(at_most, capacity - self._cache.pool.cells_of(list(self.running.values())) - gaps)

    def preempt_youngest(self) -> None:
        youngest = next(reversed(self.running))
        self.remove(youngest)
        self.waiting.appendleft(youngest)

    def remove(self, request: Request) -> None:
        """Takes a request out of the queue or its slot. The slot keeps no guesses that are still unverified."""
        if request not in self.running:
            self.waiting.remove(request)
            return
        slot = self.running.pop(request)
        self._cache.drop_rejected(slot, min(len(slot.keys), len(request.keys)))
        self._cache.release(slot)
        self.checkpoints.pop(request, None)
        self.has_running_changed = True

    def _find_leader(self, wanted: Keys, least_length: int) -> bool:
        """Looks for a running request that is about to compute at least that long a prefix of `wanted`.

        The one that it finds is told to take a checkpoint where the two part.
        """
        for leader, slot in self.running.items():
            common = common_prefix(leader.keys, wanted)
            if common >= least_length and common > len(slot.keys):
                if leader in self.checkpoints:
                    self.checkpoints[leader].add_branch(common)
                return True
        return False

    def _has_room_for(self, request: Request, match: Match) -> bool:
        if all(slot.in_use for slot in self._cache.pool.slots):  # drafts in flight hold the others, for rollbacks
            return False
        needed = len(request.keys) - self._cache.held_by(match, list(self.running.values()))
        needed += len(self.running) * _HEADROOM_CELLS
        return self.spare_cells(at_most=needed) == needed

    def _start(self, request: Request, match: Match) -> None:
        slot = self._cache.acquire(match)
        slot.is_private = not request.cache_prompt
        self.running[request] = slot
        self.has_running_changed = True
        request.start(len(slot.keys))
        if self._takes_checkpoints:
            edge_after = request.images.edge_after if request.images else None
            checkpoints = Checkpoints(
                self._cache, slot, request.prompt_length, len(request.keys), match.longest_seen, edge_after
            )
            checkpoints.take_if_due()
            self.checkpoints[request] = checkpoints
