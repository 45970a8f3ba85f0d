"""Decides how work is divided into steps that follow one another through the workers.

A step takes its latency to pass all stages, and keeps the slowest one busy for its interval. With `depth` steps in
flight, each comes round again after the longer of one latency and `depth` intervals. Smaller steps overlap more, but
where a batch is nearly free they are no quicker, and then the work stays whole.
"""

import math
from collections.abc import Sequence

from llmrun.config.pieces import piece_sizes
from llmrun.engine.pipeline.step_times import StepTimes
from llmrun.types.batch import StepTiming

MAX_DEPTH = 16

_LEAST_STAGES = 1.2  # below this, steps overlap too little to matter
# A smaller step must promise these gains, as a margin for what the estimates miss.
_LEAST_GROUP_GAIN = 1.06
_LEAST_PIECE_GAIN = 1.03


class PipelinePolicy:
    """Learns from the steps that come with a timing. Until one has, it keeps one step in flight and divides nothing.

    A `fixed_depth` takes the place of all measurements, so that tests don't depend on a machine's speed.
    """

    def __init__(self, fixed_depth: int | None = None) -> None:
        self._fixed_depth = fixed_depth
        self._prompt_times = StepTimes()  # of steps without outputs, which overlap wherever the output layer is
        self._decode_times = StepTimes(like=self._prompt_times)
        self._backlog_tokens = 0
        self._piece_tokens = 0

    def observe_prompt(self, tokens: int, timing: StepTiming) -> None:
        self._prompt_times.observe(tokens, timing)

    def observe_decode(self, tokens: int, timing: StepTiming) -> None:
        self._decode_times.observe(tokens, timing)

    @property
    def decode_overlaps(self) -> bool:
        """Tells whether steps with outputs can overlap, which takes the output layer on the last worker."""
        if self._fixed_depth:
            return self._fixed_depth > 1
        return bool(self._decode_times) and self._decode_times.estimate(1).stages >= _LEAST_STAGES

    def decode_timing(self, tokens: int) -> StepTiming:
        """Estimates a step in which every token has an output. `decode_overlaps` must be true."""
        if self._fixed_depth:
            return StepTiming(tokens, tokens / self._fixed_depth)
        return self._decode_times.estimate(tokens)

    def piece_tokens(self, backlog_tokens: int, longest_tokens: int, most_tokens: int) -> int:
        """Returns the size of the steps in which to read that many tokens of prompts, given the longest's length.

        It is chosen anew only when the backlog has grown, since a small step gains nothing behind large ones.
        """
        if backlog_tokens > self._backlog_tokens:
            sizes = piece_sizes(backlog_tokens, longest_tokens, most_tokens)
            self._piece_tokens = self._best_piece(backlog_tokens, sizes)
        self._backlog_tokens = backlog_tokens
        return self._piece_tokens

    def end_prompts(self) -> None:
        """Notes that no prompt is left to read."""
        self._backlog_tokens = 0

    def prompt_depth(self, piece_tokens: int) -> int:
        """Returns how many steps may be in flight beside a prompt. One waits, so that the slowest stage never does."""
        if self._fixed_depth or not self._prompt_times:
            return self._fixed_depth or 1
        return min(MAX_DEPTH, round(self._prompt_times.estimate(piece_tokens).stages) + 1)

    def groups(self, streams: int) -> int:
        """Returns the number of steps in flight among which to divide that many streams."""
        if streams == 1 or not self.decode_overlaps:
            return 1
        best_groups = 1
        best_s = self.decode_timing(streams).latency_s
        for groups in range(2, min(streams, MAX_DEPTH) + 1):
            size = math.ceil(streams / groups)
            if math.ceil(streams / size) == groups:
                cycle_s = self.decode_timing(size).cycle_s(groups)
                if cycle_s * _LEAST_GROUP_GAIN < best_s:
                    best_groups = groups
                    best_s = cycle_s
        return best_groups

    def _best_piece(self, backlog_tokens: int, sizes: Sequence[int]) -> int:
        """Returns the largest piece that is nearly as quick as any."""
        if self._fixed_depth or not self._prompt_times:
            return max(sizes)
        seconds = {size: self._prompt_s(backlog_tokens, size) for size in sizes}
        return max(size for size, each_s in seconds.items() if each_s <= _LEAST_PIECE_GAIN * min(seconds.values()))

    def _prompt_s(self, tokens: int, piece_tokens: int) -> float:
        """Estimates the time to read that many tokens in whole pieces and one odd one."""
        whole_pieces, odd_tokens = divmod(tokens, piece_tokens)
        if not whole_pieces:
            return self._prompt_times.estimate(tokens).latency_s
        piece = self._prompt_times.estimate(piece_tokens)
        odd_s = self._prompt_times.estimate(odd_tokens).interval_s if odd_tokens else 0
        return odd_s + piece.latency_s + (whole_pieces - 1) * piece.interval_s
