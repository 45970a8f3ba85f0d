"""The settings of a llama.cpp context, from the options of a load."""

from dataclasses import dataclass
from typing import Protocol

from llmrun.config.load_options import LIMITS, LoadOptions
from llmrun.system.machine import default_threads

DEFAULT_PARALLEL = 8
DEFAULT_UBATCH = 512
LONGEST_CHOSEN_CONTEXT = 32768
MEAN, CLS, LAST, RANK = 1, 2, 3, 4  # llama.cpp's kinds of pooling

# Sequences beyond those that run, for cached prefixes and checkpoints. Each costs a row of logits; on a recurrent model
# it costs a whole state, which may be 100 MB.
_SPARE_SEQUENCES = 24
_LEAST_SPARE_STATES = 3
_DRAFT_OUTPUTS = 64


class Traits(Protocol):
    window: int
    recurrent: bool
    pooling: int


@dataclass(frozen=True)
class ContextParams:
    context: int
    parallel: int
    sequences: int
    outputs: int  # rows of logits in a step
    batch_size: int
    ubatch_size: int
    threads: int
    flash_attention: str
    cache_type_k: str
    cache_type_v: str


def ubatch_of(options: LoadOptions) -> int:
    return options.ubatch_size or min(DEFAULT_UBATCH, options.batch_size or DEFAULT_UBATCH)


def context_params_of(options: LoadOptions, context: int, model: Traits | None = None) -> ContextParams:
    ubatch_size = ubatch_of(options)
    # By default a step is one ubatch: a larger one computes no faster, and makes streams and cancellations wait.
    # With a sliding window it must be. llama.cpp tries a step's ubatches out first, and in undoing that it doesn't
    # bring back the cells that a later one pushed out of the window, which an earlier one still needs.
    batch_size = ubatch_size if model and model.window else options.batch_size or ubatch_size
    parallel = options.parallel or DEFAULT_PARALLEL
    spare = max(_LEAST_SPARE_STATES, min(parallel, DEFAULT_PARALLEL)) if model and model.recurrent else _SPARE_SEQUENCES
    sequences = min(parallel + spare, LIMITS["parallel"][1])
    wanted = parallel * (options.draft_tokens + 1) if options.draft_tokens else _DRAFT_OUTPUTS * options.speculates
    return ContextParams(
        context=context,
        parallel=parallel,
        sequences=sequences,
        outputs=max(sequences, batch_size if model and model.pooling else min(wanted, batch_size, context)),
        batch_size=min(batch_size, context),
        ubatch_size=ubatch_size,
        threads=options.threads or default_threads(),
        flash_attention=options.flash_attention,
        cache_type_k=options.cache_type_k,
        cache_type_v=options.cache_type_v,
    )
