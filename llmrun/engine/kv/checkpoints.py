"""Where to keep a request's state, on a model that can't go back freely."""

from llmrun.engine.kv.prefix_cache import Kind, PrefixCache, Slot

# From the prompt's end. The next turn often lacks the last few tokens, such as an opened <think>; and another question
# about the same document lacks some more.
_BEFORE_END, _WELL_BEFORE_END = 8, 256
_REPLY_TOKENS = 64  # between moves of the checkpoint that follows the reply, whose end may come back changed


class Checkpoints:
    """Of one running request."""

    def __init__(self, cache: PrefixCache, slot: Slot, prompt_length: int, branch: int) -> None:
        """At `branch`, the prompt parts from an earlier one. Others are likely to part there too."""
        self._cache, self._slot = cache, slot
        start, self._marks = len(slot.tokens), dict[int, Kind]()
        if prompt_length >= start + 2 * _WELL_BEFORE_END:
            self._marks[prompt_length - _WELL_BEFORE_END] = Kind.SPARE
        if end := max(start, prompt_length - _BEFORE_END):
            self._marks[end] = Kind.PROMPT
        if branch >= start + _BEFORE_END:
            self.add_branch(branch)
        self._next_move = prompt_length + _REPLY_TOKENS
        self._moving: tuple[Slot, int] | None = None  # with its `last_used`, to notice another's use of it

    def add_branch(self, position: int) -> None:
        self._marks[position] = Kind.BRANCH

    def next_stop(self, end: int) -> int:
        """Where the next span must end at the latest."""
        return min([end, *self._marks])

    def take_if_due(self) -> None:
        length = len(self._slot.tokens)
        if length in self._marks:
            self._cache.checkpoint(self._slot, self._marks.pop(length))
        elif length >= self._next_move:
            self._next_move = length + _REPLY_TOKENS
            earlier, stamp = self._moving or (None, 0)
            untouched = earlier and earlier.kind is Kind.SPARE and earlier.last_used == stamp
            kept = self._cache.checkpoint(self._slot, Kind.SPARE, instead_of=earlier if untouched else None)
            self._moving = (kept, kept.last_used) if kept else None
