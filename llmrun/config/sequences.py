"""Gives the number of requests that run at once, and of the sequences that a context has for them."""

from typing import NamedTuple

from llmrun.config.load_options import MAX_SEQUENCES, LoadOptions

DEFAULT_PARALLEL = 8

# Sequences beyond those that run, for cached prefixes and checkpoints. Each costs a row of logits; on a recurrent model
# it costs a whole state, which may be 100 MB.
_SPARE_SEQUENCES = 24
_MIN_SPARE_STATES = 3


class Sequences(NamedTuple):
    """The sequences of a context: one for each slot, and spare ones for cached prefixes, checkpoints and drafts."""

    parallel: int  # the slots, which is the most requests that run at once
    total: int  # `n_seq_max`


def most_sequences(options: LoadOptions) -> Sequences:
    """Returns the sequences of a model for which they cost no memory. The planner may give other models fewer."""
    parallel = options.parallel or DEFAULT_PARALLEL
    return Sequences(parallel, min(parallel + _SPARE_SEQUENCES, MAX_SEQUENCES))


def sequences_of(options: LoadOptions, recurrent: bool) -> tuple[int, int]:
    """Returns the slots, and the sequences in all."""
    parallel = options.parallel or DEFAULT_PARALLEL
    spare_sequences = _SPARE_SEQUENCES
    if recurrent:
        spare_sequences = max(_MIN_SPARE_STATES, min(parallel, DEFAULT_PARALLEL))
    sequences = min(parallel + spare_sequences, MAX_SEQUENCES)
    return parallel, sequences
