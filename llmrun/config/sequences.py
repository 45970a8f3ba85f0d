"""Defines the slots and spare sequences of a context, and the most that a load may have."""

from typing import NamedTuple

from llmrun.config.load_options import MAX_SEQUENCES, LoadOptions

MOST_CHOSEN_SLOTS = 8
_MOST_SPARE_SEQUENCES = 24


class Sequences(NamedTuple):
    """The sequences of a context: one for each slot, and spare ones for cached prefixes, checkpoints and drafts."""

    parallel: int  # the slots, which is the most requests that run at once
    total: int  # `n_seq_max`

    @property
    def spare(self) -> int:
        return self.total - self.parallel


ONE_SEQUENCE = Sequences(1, 1)


def most_sequences(options: LoadOptions) -> Sequences:
    """Returns the sequences of a model for which they cost no memory. The planner may give other models fewer."""
    return with_most_spares(options.parallel)


def with_most_spares(parallel: int | None) -> Sequences:
    """Returns these slots, or for None the most that are ever chosen, with as many spare sequences as are of use."""
    parallel = parallel or MOST_CHOSEN_SLOTS
    return Sequences(parallel, min(parallel + _MOST_SPARE_SEQUENCES, MAX_SEQUENCES))
