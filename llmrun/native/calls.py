"""Divides a step between calls to `llama_decode`, where one call can't take it, and joins their outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from llmrun.config.architectures import IGNORE_CHOSEN_OUTPUTS, MIX_UP_SEQUENCES
from llmrun.native.model import NativeModel
from llmrun.types.batch import NO_ROWS, Batch, Rows, Span, StepHandle, StepOutput, StepTiming
from llmrun.types.logits import RowCut


def split_into_calls(model: NativeModel, batch: Batch) -> list[Batch]:
    """Returns the spans of each call, in the order in which to make them. Usually there is one call."""
    if model.architecture in MIX_UP_SEQUENCES:
        return [[span] for span in batch]
    if model.architecture in IGNORE_CHOSEN_OUTPUTS:
        return [call for part in _split_at_outputs(batch) for call in _split_by_kind(model, part)]
    return _split_by_kind(model, batch)


class MergedStep:
    """A `StepHandle` that joins the outputs of the calls that a batch was split into, in the batch's order."""

    def __init__(self, batch: Batch, calls: Sequence[tuple[Batch, StepHandle]]) -> None:
        self._batch = batch
        self._calls = calls

    @property
    def is_ready(self) -> bool:
        return all(handle.is_ready for _, handle in self._calls)

    def when_ready(self, callback: Callable[[], None]) -> None:
        for _, handle in self._calls:
            if not handle.is_ready:
                handle.when_ready(lambda: self.when_ready(callback))
                return
        callback()

    def result(self) -> StepOutput:
        logits: dict[int, Rows] = {}
        cuts: dict[int, Sequence[RowCut | None]] = {}
        hidden: dict[int, Rows] = {}
        timings = []
        for spans, handle in self._calls:
            output = handle.result()
            hidden.update(output.hidden)
            if output.timing:
                timings.append(output.timing)
            begin = 0
            for span in spans:
                end = begin + span.outputs
                logits[span.sequence] = output.logits[begin:end]
                cuts[span.sequence] = output.cuts[begin:end] or [None] * span.outputs
                begin = end
        sequences = [span.sequence for span in self._batch if span.outputs]
        return StepOutput(
            np.concatenate([logits[each] for each in sequences]) if sequences else NO_ROWS,
            hidden,
            cuts=[cut for each in sequences for cut in cuts[each]],
            timing=_one_after_another(timings) if timings else None,
        )

    def borrow(self) -> StepOutput:
        return self.result()


def _one_after_another(timings: Sequence[StepTiming]) -> StepTiming:
    first, *later = timings
    later_s = sum(each.interval_s for each in later)
    return StepTiming(first.latency_s + later_s, first.interval_s + later_s)


def _split_by_kind(model: NativeModel, batch: Batch) -> list[Batch]:
    """Groups the spans that one `llama_decode` can take together, which are usually all of them.

    A `llama_batch` holds either tokens or embeddings, and a call is causal or not as a whole. Besides, a call on a
    sliding-window model must be one ubatch (see `context_params_of`), and a ubatch of a recurrent model holds only
    spans of one length.
    """
    if len(batch) == 1:
        return [batch]
    by_length = bool(model.window and model.recurrent)
    calls: dict[tuple[bool, bool, int], list[Span]] = {}
    for span in batch:
        kind = (isinstance(span.inputs, np.ndarray), span.is_causal, len(span.inputs) if by_length else 0)
        calls.setdefault(kind, []).append(span)
    return list(calls.values())


def _split_at_outputs(batch: Batch) -> list[Batch]:
    """Returns the inputs that want no logits, and then those that do, as a batch each if there are any."""
    heads = []
    tails = []
    for span in batch:
        cut = len(span.inputs) - span.outputs
        if cut:
            positions = None if span.positions is None else span.positions[..., :cut]
            heads.append(span._replace(inputs=span.inputs[:cut], outputs=0, positions=positions))
        if span.outputs:
            positions = None if span.positions is None else span.positions[..., cut:]
            tails.append(span._replace(start=span.start + cut, inputs=span.inputs[cut:], positions=positions))
    return [part for part in (heads, tails) if part]
