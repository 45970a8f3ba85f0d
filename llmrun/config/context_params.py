"""Derives the parameters of a llama.cpp context from the options of a load."""

from dataclasses import dataclass, field, replace
from typing import Protocol

from llmrun.config.heads import Head, HeadKind
from llmrun.config.load_options import POOLING_TYPES, LoadOptions
from llmrun.config.rope import RopeOptions, given_rope_options
from llmrun.config.sequences import Sequences, most_sequences
from llmrun.config.units import MIB
from llmrun.system.machine import default_threads

DEFAULT_UBATCH = 512
LONGEST_CHOSEN_CONTEXT = 32768

MEAN = POOLING_TYPES["mean"]
CLS = POOLING_TYPES["cls"]
LAST = POOLING_TYPES["last"]
RANK = POOLING_TYPES["rank"]

_ADAPTIVE_DRAFT_OUTPUTS = 64  # rows of logits for a step's drafts, when their length is not fixed
_HEAD_UBATCH = 256  # a head is a few blocks, so smaller steps cost little time, and they halve its compute buffer


class ModelTraits(Protocol):
    """Says what a model's header must say for its context to be sized."""

    window: int  # the sliding window in tokens, or 0
    recurrent: bool
    pooling: int  # the kind of pooling, or 0 for a model that generates


@dataclass(frozen=True)
class ContextParams:
    """The parameters of a llama.cpp context, with nothing left to choose.

    The planner's dry run and the engine both get them from `context_params_of`, so that their buffers are alike.
    """

    context: int  # the size of the KV cache, in tokens
    parallel: int  # requests that run at once
    sequences: int  # `n_seq_max`: those of running requests, and the spare ones
    outputs: int  # rows of logits in a step
    batch_size: int
    ubatch_size: int
    threads: int
    flash_attention: str
    cache_type_k: str
    cache_type_v: str
    rope: RopeOptions = field(default_factory=RopeOptions)
    moe_cache_bytes: int = 0
    threads_batch: int = 0  # for a step of several tokens; 0 is `threads`
    snapshots: int = 0  # `n_rs_seq`


def ubatch_of(options: LoadOptions) -> int:
    """Returns the ubatch size that was given, or else the default, cut to the batch size."""
    return options.ubatch_size or min(DEFAULT_UBATCH, options.batch_size or DEFAULT_UBATCH)


def context_params_of(
    options: LoadOptions, context: int, model: ModelTraits | None = None, sequences: Sequences | None = None
) -> ContextParams:
    """Returns the parameters for a KV cache of `context` tokens, and the `sequences` that the planner has chosen.

    With no `model`, a plain transformer is assumed.
    """
    ubatch_size = ubatch_of(options)
    # By default a step is one ubatch: a larger one computes no faster, and makes streams and cancellations wait.
    batch_size = options.batch_size or ubatch_size
    if model and model.window:
        # With a sliding window it must be, or llama.cpp computes wrong logits in a full cache. It tries a step's
        # ubatches out first, and in undoing that it doesn't bring back the cells that a later one pushed out of the
        # window, which an earlier one still needs.
        batch_size = ubatch_size

    parallel, total_sequences = sequences or most_sequences(options)

    outputs = min(_draft_outputs(options, parallel), batch_size, context)
    if model and model.pooling:
        outputs = batch_size  # pooling reads every token's row
    if model and model.pooling == MEAN:
        # llama.cpp rounds a trial batch up to a multiple of the sequences, but not its outputs, and then aborts.
        tokens = min(context, batch_size, ubatch_size)
        total_sequences = max(count for count in range(1, total_sequences + 1) if tokens % count == 0)
        parallel = min(parallel, total_sequences)

    # llama.cpp aborts unless a ubatch is longer than a draft that has snapshots, and a later ubatch overwrites them.
    least_ubatch = min(ubatch_size, batch_size, context)
    snapshots = max(0, min(options.snapshots, least_ubatch - 2)) if outputs <= ubatch_size else 0

    return ContextParams(
        context=context,
        parallel=parallel,
        sequences=total_sequences,
        outputs=max(total_sequences, outputs),
        batch_size=min(batch_size, context),
        ubatch_size=ubatch_size,
        threads=options.threads or default_threads(),
        flash_attention=options.flash_attention,
        cache_type_k=options.cache_type_k,
        cache_type_v=options.cache_type_v,
        rope=RopeOptions(**given_rope_options(options)),
        moe_cache_bytes=options.moe_cache_mib * MIB,
        threads_batch=options.threads_batch or 0,
        snapshots=snapshots,
    )


def head_params_of(target: ContextParams, head: Head) -> ContextParams:
    """Returns the parameters of a head's context, which has a cell for each of the target's, and room for drafts."""
    batch_size = max(target.outputs, min(target.ubatch_size, _HEAD_UBATCH))
    return replace(
        target,
        context=target.context + target.outputs,
        outputs=target.outputs if head.kind is HeadKind.DFLASH else target.sequences,
        batch_size=batch_size,
        ubatch_size=batch_size,
        rope=RopeOptions() if head.kind in (HeadKind.EAGLE3, HeadKind.DFLASH) else target.rope,
        moe_cache_bytes=0,
        snapshots=0,
    )


def _draft_outputs(options: LoadOptions, parallel: int) -> int:
    """Returns the rows of logits that a step needs to verify its drafts."""
    if options.draft_tokens:
        return parallel * (options.draft_tokens + 1)
    return _ADAPTIVE_DRAFT_OUTPUTS if options.speculates else 0
