"""Gives the number of requests that run at once, and of the sequences that a context has for them."""

from llmrun.config.load_options import MAX_SEQUENCES, LoadOptions

DEFAULT_PARALLEL = 8

# Sequences beyond those that run, for cached prefixes and checkpoints. Each costs a row of logits; on a recurrent model
# it costs a whole state, which may be 100 MB.
_SPARE_SEQUENCES = 24
_MIN_SPARE_STATES = 3


def sequences_of(options: LoadOptions, recurrent: bool) -> tuple[int, int]:
    """Returns the slots, and the sequences in all."""
    parallel = options.parallel or DEFAULT_PARALLEL
    spare_sequences = _SPARE_SEQUENCES
    if recurrent:
        spare_sequences = max(_MIN_SPARE_STATES, min(parallel, DEFAULT_PARALLEL))
    sequences = min(parallel + spare_sequences, MAX_SEQUENCES)
    return parallel, sequences
