"""Keeps room in the small pool that llama.cpp gives to the layers with a sliding window.

That pool has a window for each sequence, and one ubatch. llama.cpp reuses a cell that has left its sequence's window,
but never one that two sequences share, so forks would fill the pool with cells that nothing attends to.
"""

import struct

import numpy as np

from llmrun.config.load_options import MAX_SEQUENCES
from llmrun.errors import EngineError
from llmrun.native.library import llama
from llmrun.native.log import recording
from llmrun.native.model import NativeModel
from llmrun.native.state_io import read_state, write_state

# A partial state starts with a magic number, a sequence, the number of streams, and the number of cells.
_STATE_HEADER = struct.Struct("=IiII")
_STATE_MAGIC = 0xAF143CD8


class WindowPool:
    """Bounds the cells that llama.cpp can't reuse, and trims sequences to their windows before the pool would jam.

    Its context tells it of every fork and rewind. It counts in positions. Waiting for `llama_decode` to fail would not
    do: llama.cpp first tries smaller ubatches, which can overwrite cells that one of them still needs.
    """

    def __init__(self, model: NativeModel, cells: int, sequences: int) -> None:
        self._window = model.window
        self._cells = cells
        self._sequences = sequences
        # A pool without recurrent states lets a sequence beyond `n_seq_max` hold cells, though not compute any.
        self._scratch = sequences if not model.recurrent and sequences < MAX_SEQUENCES else None
        self._oldest: dict[int, int] = {}  # a sequence has no cell before this position
        self._shared_end: dict[int, int] = {}  # a sequence shares no cell from this position on
        self._room = 0  # at least this many cells can be reused

    def reserve(self, context: int, cells: int) -> None:
        """Makes sure that llama.cpp finds that many cells: a ubatch, or a window for a sequence that has none."""
        if self._room < cells:
            memory = llama.llama_get_memory(context)
            ends = {each: llama.llama_memory_seq_pos_max(memory, each) + 1 for each in range(self._sequences)}
            stale = {each: self._stale_shared_cells(each, end) for each, end in ends.items()}
            self._room = self._cells - sum(min(end, self._window) for end in ends.values())
            if self._room - sum(stale.values()) >= cells:
                self._room -= sum(stale.values())
            else:
                self._trim(context, {each: end for each, end in ends.items() if stale[each]})
        self._room -= cells

    def fork(self, context: int, source: int, target: int) -> None:
        end = llama.llama_memory_seq_pos_max(llama.llama_get_memory(context), source) + 1
        self._shared_end[source] = end
        self._shared_end[target] = end
        self._oldest[target] = self._oldest.get(source, 0)
        self._room = 0

    def rewind(self, sequence: int, position: int) -> None:
        if position == 0:
            self._oldest.pop(sequence, None)
        if position < self._shared_end.get(sequence, 0):
            self._shared_end[sequence] = position

    def prepare_load(self, context: int, sequence: int, end: int) -> None:
        """Makes room for a saved window that ends at that position, in place of the sequence's own."""
        _drop_window(context, sequence)
        self._shared_end.pop(sequence, None)
        self._room = 0
        self.reserve(context, min(end, self._window))
        self._oldest[sequence] = max(0, end - self._window)

    def clear(self) -> None:
        self._oldest.clear()
        self._shared_end.clear()

    def _stale_shared_cells(self, sequence: int, end: int) -> int:
        """Returns a bound on the sequence's cells that have left its window, and that another sequence holds too."""
        stale_end = min(self._shared_end.get(sequence, 0), end - self._window)
        return max(0, stale_end - self._oldest.get(sequence, 0))

    def _trim(self, context: int, ends: dict[int, int]) -> None:
        """Leaves each of these sequences only its window in this pool, and all its cells in the other."""
        if self._scratch is None:
            _trim_through_host(context, list(ends))
        else:
            for sequence, end in ends.items():
                _trim_in_place(context, sequence, end - self._window, self._scratch)
        for sequence, end in ends.items():
            self._oldest[sequence] = end - self._window


def _trim_in_place(context: int, sequence: int, start: int, scratch: int) -> None:
    """Copies no cell: `scratch` holds those from `start` on, in both pools, while the sequence lets go of the rest."""
    memory = llama.llama_get_memory(context)
    llama.llama_memory_seq_cp(memory, sequence, scratch, start, -1)
    llama.llama_memory_seq_rm(memory, sequence, start, -1)
    _drop_window(context, sequence)
    llama.llama_memory_seq_cp(memory, scratch, sequence, -1, -1)
    llama.llama_memory_seq_rm(memory, scratch, -1, -1)


def _trim_through_host(context: int, sequences: list[int]) -> None:
    """A partial state has only the cells in the window. All sequences let go first, or the pool might have no room."""
    states = {each: read_state(context, each, partial=True) for each in sequences}
    for sequence in sequences:
        _drop_window(context, sequence)
    for sequence, state in states.items():
        if not write_state(context, sequence, state, partial=True):
            raise EngineError("llama.cpp found no room for a sliding window. This is a bug in llmrun.")


def _drop_window(context: int, sequence: int) -> None:
    """Removes a sequence from the window pool alone, for which llama.cpp has no call.

    Loading a partial state starts with just that. This one announces a cell and then ends, so no more is done.
    """
    truncated = np.frombuffer(_STATE_HEADER.pack(_STATE_MAGIC, sequence, 1, 1), np.uint8)
    with recording(quiet=True):
        write_state(context, sequence, truncated, partial=True)
    if llama.llama_memory_seq_pos_max(llama.llama_get_memory(context), sequence) >= 0:
        raise EngineError("llama.cpp kept a sliding window that it should have dropped. This is a bug in llmrun.")
