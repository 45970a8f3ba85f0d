"""The settings of a llama.cpp context, from the options of a load."""

from dataclasses import dataclass

from llmrun.devices import default_threads
from llmrun.options import LoadOptions

DEFAULT_PARALLEL = 8
DEFAULT_UBATCH = 512


@dataclass(frozen=True)
class ContextShape:
    context: int
    sequences: int
    batch_size: int
    ubatch_size: int
    threads: int
    flash_attention: str
    cache_type_k: str
    cache_type_v: str


def ubatch_of(options: LoadOptions) -> int:
    return options.ubatch_size or min(DEFAULT_UBATCH, options.batch_size or DEFAULT_UBATCH)


def context_shape(options: LoadOptions, context: int, sliding_window: bool = False) -> ContextShape:
    ubatch_size = ubatch_of(options)
    # By default a step is one ubatch: a larger one computes no faster, and makes streams and cancellations wait.
    # With a sliding window it must be. llama.cpp tries a step's ubatches out first, and in undoing that it doesn't
    # bring back the cells that a later one pushed out of the window, which an earlier one still needs.
    batch_size = ubatch_size if sliding_window else options.batch_size or ubatch_size
    return ContextShape(
        context=context,
        sequences=options.parallel or DEFAULT_PARALLEL,
        batch_size=min(batch_size, context),
        ubatch_size=ubatch_size,
        threads=options.threads or default_threads(),
        flash_attention=options.flash_attention,
        cache_type_k=options.cache_type_k,
        cache_type_v=options.cache_type_v,
    )
