"""Copies one sequence's state between a `llama_context` and the host's RAM."""

import ctypes

import numpy as np

from llmrun.errors import EngineError
from llmrun.native.library import llama
from llmrun.types.sequence_state import StateBytes

_PARTIAL_ONLY = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_BYTE_POINTER = ctypes.POINTER(ctypes.c_uint8)


def state_bytes(context: int, sequence: int, *, partial: bool) -> int:
    """Returns the size of what `read_state` would return. It asks no device."""
    return int(llama.llama_state_seq_get_size_ext(context, sequence, _flags(partial)))


def read_state(context: int, sequence: int, *, partial: bool) -> StateBytes:
    """Waits for the steps in flight, and returns a copy of the sequence's state."""
    data = np.empty(state_bytes(context, sequence, partial=partial), np.uint8)
    pointer = data.ctypes.data_as(_BYTE_POINTER)
    if not llama.llama_state_seq_get_data_ext(context, pointer, data.size, sequence, _flags(partial)):
        raise EngineError("llama.cpp failed to copy a sequence's state.")
    return data


def write_state(context: int, sequence: int, data: StateBytes, *, partial: bool) -> bool:
    """Replaces the sequence's state, and tells whether that worked. If it didn't, the sequence must be emptied."""
    pointer = data.ctypes.data_as(_BYTE_POINTER)
    return bool(llama.llama_state_seq_set_data_ext(context, pointer, data.size, sequence, _flags(partial)))


def _flags(partial: bool) -> int:
    return _PARTIAL_ONLY if partial else 0
