"""Wraps a `llama_context`: one KV pool that numbered sequences share, and the steps that fill it."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from llmrun.config.context_params import ContextParams
from llmrun.errors import EngineError
from llmrun.native.batch import NativeBatch
from llmrun.native.calls import MergedStep, split_into_calls
from llmrun.native.cell_positions import CellPositions
from llmrun.native.context_init import new_context
from llmrun.native.library import ggml, llama
from llmrun.native.memory_kind import MemoryKind
from llmrun.native.model import NativeModel
from llmrun.native.snapshots import Snapshots
from llmrun.native.state_io import read_state, state_bytes, write_state
from llmrun.native.window_pool import WindowPool
from llmrun.types.batch import NO_ROWS, Batch, Rows, Span, StepHandle, StepOutput
from llmrun.types.sequence_state import SequenceState

_DECODE_FAILURES = {1: "the KV pool is full", -2: "memory ran out", -3: "a device failed to compute"}


class _PendingStep:
    """A `StepHandle`. `read` waits for the step, and may give logits that the next step overwrites."""

    is_ready = True

    def __init__(self, read: Callable[[Batch], StepOutput], batch: Batch) -> None:
        self._read = read
        self._batch = batch
        self._owned: StepOutput | None = None
        self.was_borrowed = False

    def when_ready(self, callback: Callable[[], None]) -> None:
        callback()

    def result(self) -> StepOutput:
        if self._owned is None:
            output = self._read_once()
            self._owned = output._replace(logits=output.logits.copy())
        return self._owned

    def borrow(self) -> StepOutput:
        if self._owned is not None:
            return self._owned
        output = self._read_once()
        self.was_borrowed = True
        return output

    def _read_once(self) -> StepOutput:
        if self.was_borrowed:
            raise EngineError("A step's output was read again after it had been borrowed. This is a bug in llmrun.")
        return self._read(self._batch)


class Context:
    """Owns a `llama_context` and its thread pool, and is the engine's real `ModelRunner`.

    Use it from one thread: under OpenMP, each calling thread gets a team of its own.
    """

    pointer: int  # 0 while it is closed
    log: str

    def __init__(self, model: NativeModel, params: ContextParams, target: "Context | None" = None) -> None:
        """A head's context has a `target`, which must be open whenever this one is."""
        self._model = model
        self._target = target
        self.layout = model.layout
        self.params = params
        self._batch = NativeBatch(model, params)
        self._positions = CellPositions()  # it outlasts `close`, since a saved state may be restored afterwards
        self._last_step: _PendingStep | None = None
        self._last_starts: dict[int, int] = {}  # of the latest call's spans, while no cell has been reused since
        self.open()
        self._snapshots = Snapshots(model, llama.llama_n_rs_seq(self.pointer))
        self.snapshots = self._snapshots.count
        self.kind = MemoryKind.of(model, params, self.log)
        self.has_partial_states = self.kind.has_partial_states
        self._window_pool = None  # it outlasts `close` too
        if self.kind.window_cells:
            self._window_pool = WindowPool(model, self.kind.window_cells, params.sequences)

    def open(self) -> None:
        """Makes the `llama_context`. After `close` and `open`, the caller must `clear` it or restore a saved state."""
        self.pointer, self.log = new_context(self._model, self.params, self._target.pointer if self._target else 0)
        self.cells: int = llama.llama_n_ctx(self.pointer)
        self._memory = llama.llama_get_memory(self.pointer)
        self._logits_address = 0
        self._logits_view = NO_ROWS

        # Without OpenMP, as on macOS, ggml would otherwise start its threads anew for every step.
        pool_params = ggml.ggml_threadpool_params_default(max(self.params.threads, self.params.threads_batch))
        self._thread_pool = ggml.ggml_threadpool_new(ctypes.byref(pool_params))
        ggml.llama_attach_threadpool(self.pointer, self._thread_pool, None)
        if count := len(self._model.adapters):
            adapters = (llama.llama_adapter_lora_p_ctypes * count)(*self._model.adapters)
            scales = (ctypes.c_float * count)(*[1.0] * count)
            llama.llama_set_adapters_lora(self.pointer, adapters, count, scales)

    def close(self) -> None:
        """Frees the KV pool and the compute buffers."""
        self._collect_last_step()
        llama.llama_free(self.pointer)
        self.pointer = 0
        ggml.ggml_threadpool_free(self._thread_pool)

    @property
    def state_format(self) -> str:
        """Describes the layout of saved states, beyond what the model and the cache types decide."""
        streams = 1 if self._model.shares_cells else self.params.sequences
        return f"{llama.__version__} {self.kind.has_flash_attention} {streams}"

    def submit(self, batch: Batch) -> StepHandle:
        """Starts a step. On a GPU or a worker it may return while the step is still being computed."""
        calls = split_into_calls(self._model, batch)
        if len(calls) == 1:
            return self._call(batch)
        return MergedStep(batch, [(spans, self._call(spans)) for spans in calls])

    def decode(self, batch: Batch) -> StepOutput:
        """Submits a step and waits for its output."""
        return self.submit(batch).result()

    def encode(self, rows: Rows) -> Rows:
        """Returns what an EAGLE-3 head's encoder makes of at most a ubatch of its model's hidden rows."""
        self._collect_last_step()
        # llama.cpp checks that the positions go on from sequence 0's, although the encoder uses none.
        struct = self._batch.fill_for_encoder(rows, start=llama.llama_memory_seq_pos_max(self._memory, 0) + 1)
        return self._compute(struct, [Span(0, 0, rows, len(rows))], encodes=True).borrow().hidden[0]

    def can_rewind(self, sequence: int, length: int, to: int) -> bool:
        """Tells whether a sequence of `length` cells could go on from its first `to`."""
        if to in (0, length):
            return True
        if self._model.recurrent:
            return False
        position = self._positions.cut_position(sequence, to)
        if position is None:
            return False
        if not self._model.window or to >= self._last_starts.get(sequence, length):
            return True
        # Removing a tail succeeds even where the cells of the window before it have been given to others.
        oldest: int = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return oldest <= max(0, position - self._model.window)

    def rewind(self, sequence: int, to: int) -> bool:
        """Keeps a sequence's first `to` cells. If llama.cpp can't, it returns False and changes nothing."""
        position = self._positions.cut_position(sequence, to)
        if position is None or not llama.llama_memory_seq_rm(self._memory, sequence, position or -1, -1):
            return False
        self._positions.cut(sequence, to)
        if not to:
            self._snapshots.forget(sequence)
        if to < self._last_starts.get(sequence, 0) or not to:
            self._last_starts.pop(sequence, None)
        if self._window_pool:
            self._window_pool.rewind(sequence, position)
        return True

    def undo(self, sequence: int, to: int) -> bool:
        """Takes a recurrent sequence back into its span of the latest step. It returns False if it has no snapshot."""
        if not (self._snapshots.reaches(sequence, to) and self.rewind(sequence, to)):
            return False
        self._snapshots.note_undone(sequence)
        return True

    def is_quick_to_fork(self, sequence: int) -> bool:
        """Tells whether `fork` would copy no state through the host."""
        return sequence not in self._snapshots.undone

    def fork(self, source: int, target: int) -> None:
        """Lets the empty sequence `target` share the cells of `source`."""
        self._snapshots.prepare_fork(self.pointer, source)
        if self._model.shares_cells:
            llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        else:
            # llama.cpp would put its copy off until the next step, by when either sequence may hold something else.
            data = read_state(self.pointer, source, partial=False)
            if not write_state(self.pointer, target, data, partial=False):
                raise EngineError("llama.cpp failed to copy a sequence.")
        self._positions.fork(source, target)
        if source in self._last_starts:
            self._last_starts[target] = self._last_starts[source]
        if self._window_pool:
            self._window_pool.fork(self.pointer, source, target)

    def state_bytes(self, sequence: int, *, partial: bool) -> int:
        """Returns the size of what `save` would return."""
        return state_bytes(self.pointer, sequence, partial=partial)

    def save(self, sequence: int, length: int, *, partial: bool) -> SequenceState:
        """Copies a sequence of `length` cells to the host."""
        data = read_state(self.pointer, sequence, partial=partial)
        return SequenceState(data, length, partial, self._positions.of(sequence))

    def load(self, sequence: int, state: SequenceState) -> bool:
        """Makes a sequence what the saved one was. If that fails, it returns False and the sequence is empty."""
        if state.is_partial and self._positions.cut_position(sequence, state.length) is None:  # it ends in an image
            self.rewind(sequence, 0)
            return False
        end = state.positions[-1] + 1 if state.positions else state.length
        self._last_starts = {}
        self._snapshots.forget(sequence)
        if self._window_pool:
            self._window_pool.prepare_load(self.pointer, sequence, end)
        is_written = write_state(self.pointer, sequence, state.data, partial=state.is_partial)
        # A hybrid model lets its later cells go only now that its recurrent state is the earlier one.
        if not (is_written and llama.llama_memory_seq_rm(self._memory, sequence, end, -1)):
            self.rewind(sequence, 0)
            return False
        self._positions.replace(sequence, state.positions)
        return True

    def clear(self) -> None:
        """Empties every sequence. It may be called while the context is closed."""
        self._positions.clear()
        self._snapshots.clear()
        self._last_starts = {}
        if self._window_pool:
            self._window_pool.clear()
        if self.pointer and self._memory:
            llama.llama_memory_clear(self._memory, False)

    def _call(self, spans: Batch) -> StepHandle:
        """Makes one call to `llama_decode`."""
        self._collect_last_step()
        struct = self._batch.fill(spans)
        if self.snapshots:
            self._snapshots.note_call(spans)
        borrows_cells = self._model.head and not self._model.head.kind.keeps_cells
        owner = self._target if self._target and borrows_cells else self
        if owner._window_pool:
            owner._window_pool.reserve(owner.pointer, struct.n_tokens)
            owner._last_starts = {}
        if self._model.window:
            self._last_starts = {span.sequence: span.start for span in spans}
        if spans[0].is_causal:
            return self._compute(struct, spans)
        if struct.n_tokens > self.params.ubatch_size:
            raise EngineError("An image is larger than a ubatch. This is a bug in llmrun.")
        llama.llama_set_causal_attn(self.pointer, False)
        try:
            return self._compute(struct, spans)
        finally:
            llama.llama_set_causal_attn(self.pointer, True)

    def _compute(self, struct: Any, spans: Batch, encodes: bool = False) -> StepHandle:
        compute = llama.llama_decode if self._memory and not encodes else llama.llama_encode
        if status := compute(self.pointer, struct):
            cause = _DECODE_FAILURES.get(status, f"status {status}")
            raise EngineError(f"llama.cpp failed in a step: {cause}.")
        if not encodes:
            self._positions.extend(spans)
        self._last_step = _PendingStep(self._read_encoded if encodes else self._read_output, spans)
        return self._last_step

    def _collect_last_step(self) -> None:
        """llama.cpp has one output buffer, so a step that nobody has read yet is copied before the buffer is reused."""
        if self._last_step and not self._last_step.was_borrowed:
            self._last_step.result()
        self._last_step = None

    def _read_output(self, spans: Batch) -> StepOutput:
        """Reads the last call's rows, the logits as a view. Only this waits for the devices, and only for rows."""
        outputs = 0
        for span in spans:
            outputs += span.outputs
        logits = self._read_logits(outputs) if outputs else NO_ROWS
        if hidden_rows := self._model.hidden_rows:
            return StepOutput(logits, hidden_rows.read(self.pointer, spans))
        return StepOutput(logits)

    def _read_encoded(self, spans: Batch) -> StepOutput:
        assert self._model.hidden_rows
        return StepOutput(NO_ROWS, self._model.hidden_rows.read(self.pointer, spans))

    def _read_logits(self, rows: int) -> Rows:
        pointer = llama.llama_get_logits(self.pointer)
        address = ctypes.addressof(pointer.contents)
        if address != self._logits_address:  # making a view costs more than sampling from it
            self._logits_address = address
            self._logits_view = np.ctypeslib.as_array(pointer, (self.params.outputs, self._model.vocabulary_size))
        return self._logits_view[:rows]
