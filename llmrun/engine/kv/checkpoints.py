"""Chooses where a request's state is kept, on sliding-window, recurrent and hybrid models, which can't go back freely.

    Checkpoint                                Kind     Serves
    the end of a reply                        REQUEST  a next turn that sends the reply back as it was
    at most 64 tokens before that             SPARE    a reply whose end comes back changed
    8 tokens before a prompt's end            PROMPT   a reply that comes back without its reasoning, or a repeat
    256 before a prompt's end, if 512 are new SPARE    another question about the same document
    where a prompt parts from an earlier one  BRANCH   a system prompt
    8 before a tool loop's first prompt ends  BRANCH   the next question, which comes without the loop's reasoning

A sliding-window model can also go back as far as llama.cpp has not yet reused the cells behind the window.
"""

from collections.abc import Callable

from llmrun.engine.kv.prefix_cache import Checkpoint, PrefixCache
from llmrun.engine.kv.slot import Slot, SlotKind

_BEFORE_END_TOKENS = 8  # the next turn often lacks a prompt's last few tokens, such as an opened <think>
_BEFORE_QUESTION_TOKENS = 256
_REPLY_TOKENS = 64  # between moves of the checkpoint that follows the reply


class Checkpoints:
    """The checkpoints that one running request has yet to take, and the one that follows its reply.

    A state can only be copied between steps, so the scheduler ends each span at `next_stop`.
    """

    def __init__(
        self,
        cache: PrefixCache,
        slot: Slot,
        prompt_length: int,
        length: int,
        branch: int,
        edge_after: Callable[[int], int] | None = None,
    ) -> None:
        """At `branch`, the prompt parts from an earlier one. Others are likely to part there too.

        `length` includes what there is of the reply, as after a preemption. `edge_after` moves a place that is inside
        an image to that image's end.
        """
        self._cache = cache
        self._slot = slot
        self._due: dict[int, SlotKind] = {}  # by the length at which to take each
        cached = len(slot.keys)
        if prompt_length >= cached + 2 * _BEFORE_QUESTION_TOKENS:
            self._due[prompt_length - _BEFORE_QUESTION_TOKENS] = SlotKind.SPARE
        near_end = max(cached, prompt_length - _BEFORE_END_TOKENS)
        if 0 < near_end < prompt_length:
            self._due[near_end] = SlotKind.PROMPT
        earlier = cache.last_prompt_or_branch(slot)
        # A reply that comes back as it was may be a step of a tool loop, whose reasoning is dropped only at its end.
        self._follows_reply = earlier is not None and len(earlier.keys) + _BEFORE_END_TOKENS < cached < prompt_length
        if self._follows_reply and earlier and earlier.kind is SlotKind.PROMPT and earlier.opens_turn:
            cache.keep_as_branch(earlier)
        if branch >= cached + _BEFORE_END_TOKENS:
            self.add_branch(branch)
        if edge_after:
            self._due = {edge_after(length): kind for length, kind in self._due.items()}
        self._next_move = length + _REPLY_TOKENS
        self._reply_checkpoint: Checkpoint | None = None
        self._reply_checkpoint_last_used = 0  # as this request left it, to notice another's use of it

    def add_branch(self, length: int) -> None:
        """Asks for a checkpoint at that length, where another request's prompt parts from this one."""
        self._due[length] = SlotKind.BRANCH

    def next_stop(self, end: int) -> int:
        """Returns where a span that would go on to `end` must stop, so that it passes no checkpoint."""
        return min([end, *self._due])

    def take_if_due(self) -> None:
        """Takes a checkpoint if the slot has reached the place for one. The scheduler calls it before each step."""
        length = len(self._slot.keys)
        if length in self._due:
            if taken := self._cache.checkpoint(self._slot, self._due.pop(length)):
                taken.opens_turn = not self._follows_reply
        elif length >= self._next_move and self._cache.pool.is_quick_to_copy(self._slot):
            self._next_move = length + _REPLY_TOKENS
            self._move_reply_checkpoint()

    def _move_reply_checkpoint(self) -> None:
        earlier = self._reply_checkpoint
        if earlier and (earlier.kind is not SlotKind.SPARE or earlier.last_used != self._reply_checkpoint_last_used):
            earlier = None  # another request has used or taken it, so it is not ours to overwrite
        if moved := self._cache.checkpoint(self._slot, SlotKind.SPARE, instead_of=earlier):
            self._reply_checkpoint = moved
            self._reply_checkpoint_last_used = moved.last_used
