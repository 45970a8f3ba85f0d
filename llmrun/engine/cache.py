"""Which tokens each of the KV pool's sequences holds. A finished request's sequence stays, for the next turn."""

import itertools
from dataclasses import dataclass, field

from llmrun.engine.runner import Runner


@dataclass(eq=False)
class Slot:
    sequence: int
    tokens: list[int] = field(default_factory=list)  # those whose KV is in the pool
    in_use: bool = False
    last_used: int = 0


class Cache:
    """Cells that forked sequences share are counted once for each, so the pool is never fuller than it seems."""

    def __init__(self, runner: Runner, sequences: int) -> None:
        self._runner = runner
        self._clock = itertools.count(1)
        self.slots = [Slot(sequence) for sequence in range(sequences)]

    def acquire(self, wanted: list[int]) -> Slot:
        """An idle slot, holding the longest prefix of `wanted` that any slot has. One slot must be idle."""
        reusable = {slot: self._reusable(slot, wanted) for slot in self.slots}
        source = max(self.slots, key=lambda slot: (reusable[slot], not slot.in_use, -len(slot.tokens)))
        length = reusable[source]
        # Cutting a long conversation for the sake of a shared system prompt would lose more than it saves.
        continues = length and not source.in_use and length >= 0.9 * len(source.tokens)
        slot = source if continues else self._idle_by_age()[0]
        if slot is not source and length:
            self._cut(slot, 0)
            self._runner.fork(source.sequence, slot.sequence)
            slot.tokens = source.tokens.copy()
        self._cut(slot, length)
        slot.in_use = True
        return slot

    def release(self, slot: Slot) -> None:
        slot.in_use = False
        slot.last_used = next(self._clock)

    def shrink_idle(self, limit: int) -> None:
        """Trims the least recently used until idle slots hold at most `limit` tokens."""
        excess = sum(len(slot.tokens) for slot in self.slots if not slot.in_use) - limit
        if excess <= 0:
            return
        for slot in self._idle_by_age():
            before = len(slot.tokens)
            self._cut(slot, max(0, before - excess))
            excess -= before - len(slot.tokens)
            if excess <= 0:
                return

    def _idle_by_age(self) -> list[Slot]:
        return sorted((s for s in self.slots if not s.in_use), key=lambda slot: (bool(slot.tokens), slot.last_used))

    def _reusable(self, slot: Slot, wanted: list[int]) -> int:
        length = _common_prefix(slot.tokens, wanted)
        return length if self._runner.can_rewind(slot.sequence, len(slot.tokens), length) else 0

    def _cut(self, slot: Slot, length: int) -> None:
        """To `length` tokens, or to none where the model can't go back that far."""
        if length == len(slot.tokens):
            return
        runner = self._runner
        if not (runner.can_rewind(slot.sequence, len(slot.tokens), length) and runner.rewind(slot.sequence, length)):
            length = 0
            runner.rewind(slot.sequence, 0)
        del slot.tokens[length:]


def _common_prefix(a: list[int], b: list[int]) -> int:
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))
