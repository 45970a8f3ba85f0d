"""Defines a slot, the prefix cache's record of one sequence, and the order in which idle slots are evicted."""

import enum
from dataclasses import dataclass, field

from llmrun.engine.kv.keys import Keys, token_keys


class SlotKind(enum.Enum):
    """Says what a slot, or a state in the host's RAM, holds. All kinds but REQUEST are checkpoints."""

    REQUEST = enum.auto()  # a running or finished request, up to the end of its reply
    PROMPT = enum.auto()  # the state near the end of a conversation's latest prompt
    BRANCH = enum.auto()  # the state where two prompts part
    SPARE = enum.auto()  # a state of low priority, close to another checkpoint, which is evicted first


# How fast each kind ages. Where sequences are few, a conversation should keep the one from which any next turn can go
# on. So spare checkpoints and those of earlier turns are evicted first, and then the ends of replies.
_AGEING_RATE = {SlotKind.REQUEST: 3, SlotKind.PROMPT: 1, SlotKind.BRANCH: 1, SlotKind.SPARE: 8}
_AGE_AT_FIRST = 4  # so that the rates also order slots that have just been used


@dataclass(eq=False)
class Slot:
    """One of the KV pool's sequences. Only this package changes it."""

    sequence: int
    keys: Keys = field(default_factory=token_keys)  # of the cells that it holds, those of a step in flight included
    in_use: bool = False
    kind: SlotKind = SlotKind.REQUEST
    last_used: int = 0  # on the cache's clock, which ticks at each use of a slot
    fragments: int = 0  # the runs into which other slots' cells have cut its own
    cells_below: int = 0  # the most cells of others that lay below one of its own when that was placed
    was_offered: bool = False  # whether the host cache needn't consider saving these cells again
    is_private: bool = False  # whether its cells are of a request with `cache_prompt` off, and must reach no disk
    opens_turn: bool = False  # for a PROMPT checkpoint, whether a next prompt may yet drop all that follows it

    def age(self, now: int) -> int:
        """Returns a weighted age. Of the idle slots, the one with the highest is evicted first."""
        return (now - self.last_used + _AGE_AT_FIRST) * _AGEING_RATE[self.kind]
