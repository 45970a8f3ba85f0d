"""Defines a placement, and the constraints that the user may put on one."""

from dataclasses import dataclass, field
from typing import NamedTuple

from llmrun.config.sequences import ONE_SEQUENCE, Sequences
from llmrun.planning.search.sequence_count import CacheTraits, SequenceLimits, fewest_sequences

Stages = tuple[tuple[str, int], ...]
"""Devices and their numbers of blocks, in the order in which a token passes them."""


@dataclass(frozen=True)
class PlacementConstraints:
    """Holds what the user has set. The planner chooses whatever is None or empty."""

    context: int | None = None
    ubatch_size: int | None = None
    batch_size: int | None = None
    cpu_experts: int | None = None
    stages: Stages = ()
    sequence_limits: SequenceLimits = field(default_factory=SequenceLimits)
    sequences: Sequences | None = None  # once they are chosen

    def sequences_for(self, model: CacheTraits) -> Sequences:
        """Returns the sequences to search with, which are the fewest until they are chosen."""
        return self.sequences or fewest_sequences(self.sequence_limits, model)


@dataclass(frozen=True)
class Setup:
    """Holds the choices that come before the split of the blocks, such as the context and the ubatch size."""

    context: int
    ubatch_size: int
    output: str | None  # this machine's CPU or one of its GPUs; None is the last device, which is then a worker's
    cpu_experts: int = 0  # the number of leading blocks whose experts stay in RAM
    sequences: Sequences = ONE_SEQUENCE
    pipelined: bool = False  # llama.cpp's pipeline parallelism is on, on the terms of `MemoryCosts.allows`


@dataclass(frozen=True)
class Placement:
    """Says where every part of a model goes. A device has at most one stage."""

    stages: Stages
    setup: Setup

    @property
    def output(self) -> str:
        """The name of the device that holds the output layer."""
        return self.setup.output or self.stages[-1][0]

    def spans(self) -> dict[str, tuple[int, int]]:
        """Returns each device's first block and the one after its last, in the order of the stages."""
        spans = {}
        start = 0
        for name, count in self.stages:
            spans[name] = (start, start + count)
            start += count
        return spans


class Candidate(NamedTuple):
    """A placement that fits, with the predicted time that the search minimises."""

    total_s: float
    placement: Placement
