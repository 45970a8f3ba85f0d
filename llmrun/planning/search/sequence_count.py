"""Says how many slots and spare sequences a model gets, given what they cost and which counts fit.

On a model with a sliding window or a recurrent state, each sequence takes memory on the devices. The context is
therefore chosen with the fewest sequences, and more are added only in the memory that is then left over.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

from llmrun.config.architectures import SPARSE_ONLY_ALONE
from llmrun.config.load_options import LoadOptions
from llmrun.config.sequences import ONE_SEQUENCE, Sequences, with_most_spares
from llmrun.config.units import MIB

USUAL_SLOTS = 4  # llama-server's default
_MOST_GROWTH = 1.1  # of the KV cache and states, over those of the usual or the given slots alone
_NEGLIGIBLE_BYTES = 32 * MIB

_Choice = TypeVar("_Choice")


class CacheTraits(Protocol):
    """Says what kind of memory a model has. A loaded model and its `Sizes` both do."""

    @property
    def architecture(self) -> str: ...
    @property
    def window(self) -> int: ...
    @property
    def recurrent(self) -> bool: ...
    @property
    def shares_cells(self) -> bool: ...


@dataclass(frozen=True)
class SequenceLimits:
    """Holds what the user and earlier loads have settled about the sequences."""

    parallel: int | None = None  # the user's -np, which is never changed
    may_draft: bool = True
    must_draft: bool = False  # the user has asked for drafts
    most: Sequences | None = None  # those of an earlier load

    @classmethod
    def of(cls, options: LoadOptions, most: Sequences | None) -> Self:
        must_draft = bool(options.named_draft or options.draft_tokens)
        return cls(options.parallel, options.speculates, must_draft, most)


def sequences_take_memory(model: CacheTraits) -> bool:
    """Returns whether a sequence costs more than a row of logits."""
    return bool(model.window or model.recurrent)


def fewest_sequences(limits: SequenceLimits, model: CacheTraits) -> Sequences:
    """Returns the sequences that the model has however short memory is."""
    if model.architecture in SPARSE_ONLY_ALONE and limits.parallel == 1:
        return ONE_SEQUENCE
    if not sequences_take_memory(model):
        return with_most_spares(limits.parallel)
    parallel = limits.parallel or 1
    # A recurrent state can't be rewound, so a draft needs a copy of it in a spare sequence.
    spare = 1 if model.recurrent and limits.must_draft else 0
    return Sequences(parallel, min(parallel + spare, with_most_spares(parallel).total))


def choose_sequences(
    limits: SequenceLimits,
    model: CacheTraits,
    kv_bytes: Callable[[Sequences], float],
    fits: Callable[[Sequences], bool],
) -> Sequences:
    """Returns the most sequences that are worth their memory and that fit. The spare ones go first, and then slots.

    The fewest are taken to fit. The two functions are called a few times each, and never if sequences cost nothing.
    """
    fewest = fewest_sequences(limits, model)
    if not sequences_take_memory(model):
        return fewest
    ample = _with_ample_memory(limits, model, kv_bytes)
    kept = limits.most or ample
    most_slots = min(ample.parallel, kept.parallel)
    totals = range(fewest.total + 1, min(ample.total, kept.total) + 1)
    more = [Sequences(limits.parallel or min(most_slots, total - fewest.spare), total) for total in totals]
    return last_that(fits, more) or fewest


def last_that(holds: Callable[[_Choice], bool], choices: Sequence[_Choice]) -> _Choice | None:
    """Returns the last choice that `holds` is true of, or None. It must be true of all before that one."""
    if choices and holds(choices[-1]):
        return choices[-1]
    count = bisect.bisect_left(choices[:-1], True, key=lambda each: not holds(each))
    return choices[count - 1] if count else None


def _with_ample_memory(limits: SequenceLimits, model: CacheTraits, kv_bytes: Callable[[Sequences], float]) -> Sequences:
    """Returns as many sequences as keep the KV cache and states close to llama-server's for the same options."""
    most = with_most_spares(limits.parallel)
    slots = limits.parallel or USUAL_SLOTS
    usual = Sequences(slots, slots)
    if not model.shares_cells:  # each sequence has a whole cache, so a spare one would save no memory by sharing
        return usual
    if kv_bytes(most) - kv_bytes(fewest_sequences(limits, model)) <= _NEGLIGIBLE_BYTES:
        return most
    allowed_bytes = _MOST_GROWTH * kv_bytes(usual)
    with_spares = [Sequences(min(most.parallel, total - 1), total) for total in range(slots + 1, most.total + 1)]
    if affordable := last_that(lambda each: kv_bytes(each) <= allowed_bytes, with_spares):
        return affordable
    # Drafts pay while few requests run. With more slots, an idle one lends its sequence then.
    if model.recurrent and limits.may_draft and slots < USUAL_SLOTS:
        return Sequences(slots, slots + 1)
    return usual
