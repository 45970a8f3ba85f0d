"""Divides a step between calls to `llama_decode`, where one call can't take it, and joins their outputs."""

from collections.abc import Iterable

import numpy as np

from llmrun.config.architectures import IGNORE_CHOSEN_OUTPUTS, MIX_UP_SEQUENCES
from llmrun.native.model import NativeModel
from llmrun.types.batch import NO_ROWS, Batch, Rows, Span, StepOutput


def split_into_calls(model: NativeModel, batch: Batch) -> list[Batch]:
    """Returns the spans of each call, in the order in which to make them. Usually there is one call."""
    if model.architecture in MIX_UP_SEQUENCES:
        return [[span] for span in batch]
    if model.architecture in IGNORE_CHOSEN_OUTPUTS:
        return [call for part in _split_at_outputs(batch) for call in _split_by_kind(model, part)]
    return _split_by_kind(model, batch)


def merge_outputs(batch: Batch, calls: Iterable[tuple[Batch, StepOutput]]) -> StepOutput:
    """Joins the outputs of the calls that a batch was split into, with the rows in the batch's order."""
    logits: dict[int, Rows] = {}
    hidden: dict[int, Rows] = {}
    for spans, output in calls:
        hidden.update(output.hidden)
        begin = 0
        for span in spans:
            logits[span.sequence] = output.logits[begin : begin + span.outputs]
            begin += span.outputs
    parts = [logits[span.sequence] for span in batch if span.outputs]
    return StepOutput(np.concatenate(parts) if parts else NO_ROWS, hidden)


def _split_by_kind(model: NativeModel, batch: Batch) -> list[Batch]:
    """Groups the spans that one `llama_decode` can take together, which are usually all of them.

    A `llama_batch` holds either tokens or embeddings. Besides, a call on a sliding-window model must be one
    ubatch (see `context_params_of`), and a ubatch of a recurrent model holds only spans of one length.
    """
    if len(batch) == 1:
        return [batch]
    by_length = bool(model.window and model.recurrent)
    calls: dict[tuple[bool, int], list[Span]] = {}
    for span in batch:
        kind = (isinstance(span.inputs, np.ndarray), len(span.inputs) if by_length else 0)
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
