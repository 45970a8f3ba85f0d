"""Writes spans into a `llama_batch`, and refuses those that would make llama.cpp abort or read out of bounds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.config.context_params import ContextParams
from llmrun.errors import EngineError
from llmrun.native.library import llama
from llmrun.native.model import NativeModel
from llmrun.types.batch import NO_ROWS, Batch, Positions, Rows, Span, hidden_inputs_of


class NativeBatch:
    """Owns the arrays that a `llama_batch` points to, so that filling it takes no call into C.

    llama.cpp copies a batch before `llama_decode` returns, so one of these serves every step of a context.
    """

    def __init__(self, model: NativeModel, params: ContextParams) -> None:
        self._model = model
        self._params = params
        size = params.batch_size
        self._tokens = np.zeros(size, np.int32)
        self._embeddings = NO_ROWS
        self._positions = np.zeros(size * model.position_sections, np.int32)
        self._sequences = np.zeros(size, np.int32)
        self._wants_logits = np.zeros(size, np.int8)
        # llama.cpp takes a list of sequences for each cell. Each of ours has one entry, in `_sequences`.
        self._sequence_counts = np.ones(size, np.int32)
        self._sequence_pointers = self._sequences.ctypes.data + 4 * np.arange(size, dtype=np.uintp)
        self._token_struct = self._new_struct()
        _point(self._token_struct, "token", self._tokens)
        self._embedding_struct = self._new_struct()
        self._paired_struct = self._new_struct()  # for tokens that each come with a hidden state
        _point(self._paired_struct, "token", self._tokens)

    def fill(self, spans: Batch) -> Any:
        """Returns the spans as a struct that lasts until the next call. All must hold tokens, or all embeddings."""
        if isinstance(spans[0].inputs, np.ndarray):
            return self._fill_embeddings(spans)
        self._token_struct.n_tokens = self._fill_sequences_and_outputs(spans)
        begin = 0
        for span in spans:
            end = begin + len(span.inputs)
            if end - begin == 1 and span.positions is None:  # a slice would cost several times as much
                self._tokens[begin] = span.inputs[0]
                self._positions[begin] = span.start
            else:
                self._tokens[begin:end] = span.inputs
                self._positions[begin:end] = _flat_positions(span)
            begin = end
        if spans[0].hidden_inputs is None:
            return self._token_struct
        self._paired_struct.n_tokens = begin
        self._embeddings = hidden_inputs_of(spans)
        if self._embeddings.shape != (begin, self._model.output_width):
            raise EngineError("A span's hidden states don't match its tokens or its head. This is a bug in llmrun.")
        _point(self._paired_struct, "embd", self._embeddings)
        return self._paired_struct

    def fill_for_encoder(self, rows: Rows, start: int) -> Any:
        """Returns a struct for `llama_encode`, which gives an output for every row, and keeps no cells."""
        struct = self._fill_embeddings([Span(0, start, rows, outputs=0)])
        self._wants_logits[: len(rows)] = 1
        return struct

    def _fill_embeddings(self, spans: Batch) -> Any:
        cells = self._fill_sequences_and_outputs(spans)
        width = self._model.input_width
        if any(np.shape(span.inputs)[1:] != (width,) for span in spans):
            raise EngineError(f"A span's embeddings are not rows of {width} numbers. This is a bug in llmrun.")
        self._embeddings = np.ascontiguousarray(np.concatenate([span.inputs for span in spans]), np.float32)
        # llama.cpp wants the first section of all cells, then the second, and so on.
        positions = np.concatenate([self._sectioned_positions(span) for span in spans], axis=1)
        self._positions[: positions.size] = positions.ravel()
        _point(self._embedding_struct, "embd", self._embeddings)
        self._embedding_struct.n_tokens = cells
        return self._embedding_struct

    def _fill_sequences_and_outputs(self, spans: Batch) -> int:
        """Returns the number of cells."""
        params = self._params
        end = 0
        outputs = 0
        for span in spans:
            begin = end
            end += len(span.inputs)
            outputs += span.outputs
            fits = begin < end <= params.batch_size and outputs <= params.outputs
            if not (fits and 0 <= span.sequence < params.sequences):
                raise EngineError("A step is larger than its context allows. This is a bug in llmrun.")
            if end - begin == 1:
                self._sequences[begin] = span.sequence
                self._wants_logits[begin] = span.outputs
            else:
                self._sequences[begin:end] = span.sequence
                self._wants_logits[begin:end] = 0
                self._wants_logits[end - span.outputs : end] = 1
        return end

    def _sectioned_positions(self, span: Span) -> Positions:
        """Returns a row of positions for each of the model's sections."""
        sections = self._model.position_sections
        if span.positions is not None and span.positions.shape == (sections, len(span.inputs)):
            return span.positions
        positions = np.tile(_flat_positions(span), (sections, 1))
        positions[3:] = 0  # llama.cpp itself turns a token's position p into (p, p, p, 0)
        return positions

    def _new_struct(self) -> Any:
        struct = llama.llama_batch()
        _point(struct, "pos", self._positions)
        _point(struct, "n_seq_id", self._sequence_counts)
        _point(struct, "seq_id", self._sequence_pointers)
        _point(struct, "logits", self._wants_logits)
        return struct


def _flat_positions(span: Span) -> Positions:
    """Returns one position for each cell."""
    if span.positions is None:
        return np.arange(span.start, span.start + len(span.inputs), dtype=np.int32)
    if span.positions.shape != (len(span.inputs),):
        raise EngineError("A span's positions don't match its inputs or its model. This is a bug in llmrun.")
    return span.positions


def _point(struct: Any, field: str, array: NDArray[Any]) -> None:
    pointer_type = dict(struct._fields_)[field]
    setattr(struct, field, array.ctypes.data_as(pointer_type))
