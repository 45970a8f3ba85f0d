"""A llama_context: one KV pool shared by numbered sequences, and the step that fills it."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.config.context_params import ContextParams
from llmrun.config.load_options import CACHE_TYPES, FLASH_ATTENTION
from llmrun.errors import EngineError, ModelError
from llmrun.native.library import ggml, llama
from llmrun.native.log import recording
from llmrun.native.model import NativeModel, failure
from llmrun.types.batch import Span


def new_context(model: NativeModel, shape: ContextParams) -> tuple[int, str]:
    """A llama_context, and the log of making it."""
    params = llama.llama_context_default_params()
    # llama.cpp clamps the batch to n_ctx, and aborts if that leaves fewer tokens than sequences.
    params.n_ctx = max(shape.context, shape.sequences)
    params.n_batch = max(shape.batch_size, shape.sequences)
    params.n_ubatch = shape.ubatch_size
    params.n_seq_max, params.n_outputs_max = shape.sequences, shape.outputs
    params.n_threads = params.n_threads_batch = shape.threads
    params.flash_attn_type = FLASH_ATTENTION[shape.flash_attention]
    params.type_k, params.type_v = CACHE_TYPES[shape.cache_type_k].number, CACHE_TYPES[shape.cache_type_v].number
    params.kv_unified = True
    params.swa_full = True  # so that a sliding-window model can go back to the start of its last reply
    params.no_perf = True
    if model.pooling:
        params.embeddings, params.pooling_type = True, model.pooling
    with recording() as log:
        pointer = llama.llama_init_from_model(model.pointer, params)
    if not pointer:
        what = f"llama.cpp can't make a context of {shape.context} tokens"
        raise failure(what, log, model.layout, "Check -c, -ctk, -ctv and -fa against the model.")
    if not (model.pooling or llama.llama_get_memory(pointer)):
        raise ModelError("This model writes no text, and doesn't say how to pool its vectors. Take another GGUF of it.")
    return pointer, log.text


class Context:
    """Use it from one thread: under OpenMP, each calling thread gets a team of its own."""

    def __init__(self, model: NativeModel, shape: ContextParams) -> None:
        self._model, self.shape = model, shape
        self._batch = _Batch(shape.batch_size, shape.sequences, shape.outputs)
        self.open()

    def open(self) -> None:
        """Again after `close`, with an empty pool."""
        model, shape = self._model, self.shape
        self.pointer, self.log = new_context(model, shape)
        self.cells: int = llama.llama_n_ctx(self.pointer)
        self._memory = llama.llama_get_memory(self.pointer)

        # Without OpenMP, as on macOS, ggml would otherwise start its threads anew for every step.
        self._pool = ggml.ggml_threadpool_new(ctypes.byref(ggml.ggml_threadpool_params_default(shape.threads)))
        ggml.llama_attach_threadpool(self.pointer, self._pool, None)
        if count := len(model.adapters):
            adapters = (llama.llama_adapter_lora_p_ctypes * count)(*model.adapters)
            llama.llama_set_adapters_lora(self.pointer, adapters, count, (ctypes.c_float * count)(*[1.0] * count))
        self._logits_view: tuple[int, NDArray[np.float32]] = (0, np.empty((0, 0), np.float32))

    def decode(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """The spans' rows of logits, in order. The rows may be changed, and last until the next call."""
        if not (self._model.window and self._model.recurrent):
            return self._decode(spans)
        # With a window, a call must be one ubatch (see shape.py). With a state, that holds only spans of one length.
        rows: dict[int, NDArray[np.float32]] = {}
        for length in {len(span.tokens) for span in spans}:
            alike = [span for span in spans if len(span.tokens) == length]
            parts = np.split(self._decode(alike).copy(), np.cumsum([span.outputs for span in alike]))
            rows |= {span.sequence: part for span, part in zip(alike, parts, strict=False) if span.outputs}
        return np.concatenate([rows[span.sequence] for span in spans if span.outputs] or [self._logits_view[1][:0]])

    def _decode(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        if not (outputs := self._run(spans)):
            return self._logits_view[1][:0]
        pointer = llama.llama_get_logits(self.pointer)
        address = ctypes.addressof(pointer.contents)
        if address != self._logits_view[0]:  # making a view costs more than sampling from it
            shape = (self.shape.outputs, self._model.vocabulary_size)
            self._logits_view = (address, np.ctypeslib.as_array(pointer, shape))
        return self._logits_view[1][:outputs]

    def _run(self, spans: Sequence[Span]) -> int:
        outputs = self._batch.fill(spans)
        if status := (llama.llama_decode if self._memory else llama.llama_encode)(self.pointer, self._batch.struct):
            causes = {1: "the KV pool is full", -2: "memory ran out", -3: "a device failed to compute"}
            raise EngineError(f"llama.cpp failed in a step: {causes.get(status, f'status {status}')}.")
        return outputs

    def can_rewind(self, sequence: int, length: int, to: int) -> bool:
        """Whether a sequence of `length` tokens could go on from its first `to`."""
        if to in (0, length):
            return True
        if self._model.recurrent:
            return False
        # Removing a tail succeeds even where the cells of the window before it have been given to others.
        oldest = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return bool(oldest <= max(0, to - self._model.window)) if self._model.window else True

    def rewind(self, sequence: int, to: int) -> bool:
        """Drops a sequence's tokens from position `to` on. False if llama.cpp can't, which changes nothing."""
        return bool(llama.llama_memory_seq_rm(self._memory, sequence, to or -1, -1))

    def fork(self, source: int, target: int) -> None:
        """Lets an empty sequence share another's cells."""
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def clear(self) -> None:
        if self.pointer and self._memory:
            llama.llama_memory_clear(self._memory, False)

    def close(self) -> None:
        llama.llama_free(self.pointer)
        self.pointer = 0
        ggml.ggml_threadpool_free(self._pool)


class _Batch:
    """A llama_batch over numpy arrays, so that filling it takes no call per token."""

    def __init__(self, size: int, sequences: int, outputs: int) -> None:
        self._size, self._sequences, self._outputs = size, sequences, outputs
        self._tokens, self._positions, self._sequence_ids = (np.zeros(size, np.int32) for _ in range(3))
        self._wanted = np.zeros(size, np.int8)
        self._ones = np.ones(size, np.int32)
        self._id_pointers = self._sequence_ids.ctypes.data + 4 * np.arange(size, dtype=np.uintp)
        self.struct = llama.llama_batch()
        arrays: dict[str, NDArray[Any]] = {
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": self._ones,
            "seq_id": self._id_pointers,
            "logits": self._wanted,
        }
        for name, array in arrays.items():
            setattr(self.struct, name, array.ctypes.data_as(dict(self.struct._fields_)[name]))

    def fill(self, spans: Sequence[Span]) -> int:
        end = outputs = 0
        for span in spans:
            begin, end = end, end + len(span.tokens)
            outputs += span.outputs
            if not (begin < end <= self._size and outputs <= self._outputs and 0 <= span.sequence < self._sequences):
                raise EngineError("A step is larger than its context allows. This is a bug in llmrun.")
            self._tokens[begin:end] = span.tokens
            self._positions[begin:end] = range(span.start, span.start + end - begin)
            self._sequence_ids[begin:end] = span.sequence
            self._wanted[begin:end] = 0
            self._wanted[end - span.outputs : end] = 1
        self.struct.n_tokens = end
        return outputs
