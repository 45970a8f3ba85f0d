"""This module lets a worker answer a read of logits with each row's highest ones, and keep the rows for a while.

Its two commands travel among ggml's, and the worker's end of the tunnel answers them itself.
"""

import enum
import struct

import numpy as np

from llmrun.rpc import frames
from llmrun.types.logits import TOP_LOGITS, TOP_ROW, Logits, top

_READ = struct.Struct("<QQ")  # READ's request starts with its number, and that of the oldest read to keep
_ROW = struct.Struct("<QQ")  # ROW's request: the number of a read, and the row's index in it

TOP_ROW_BYTES = TOP_ROW.itemsize
MAX_REQUEST_BYTES = _READ.size + frames.TENSOR_BYTES + frames.RANGE.size


class Command(enum.IntEnum):
    """Holds values that ggml's commands don't use."""

    READ = 128  # a GET_TENSOR of logits, answered by the highest of each row
    ROW = 129  # answered by one whole row of an earlier read


def read_request(number: int, oldest_kept: int, get_tensor_body: bytes) -> bytes:
    return frames.request(Command.READ, _READ.pack(number, oldest_kept) + get_tensor_body)


def row_request(number: int, row: int) -> bytes:
    return frames.request(Command.ROW, _ROW.pack(number, row))


def fill_row(answer: bytes, row: int, logits: Logits) -> float:
    """Writes one row of READ's answer into `logits`, and returns a value that no missing logit exceeds."""
    highest = np.frombuffer(answer, TOP_ROW)[row]
    logits.fill(-np.inf)
    logits.put(highest["tokens"], highest["logits"], mode="clip")
    return float(highest["logits"][-1])


class KeptRows:
    """Owns the whole rows that a session's client may still ask for. One thread calls it."""

    def __init__(self) -> None:
        self._rows: dict[int, Logits] = {}  # by the read's number

    @staticmethod
    def get_tensor_body(request: bytes) -> bytes:
        """Returns the part of a READ request that is for ggml."""
        return request[_READ.size :]

    def answer_read(self, request: bytes, data: bytes) -> bytes:
        """Keeps the rows that ggml gave for a READ request, and returns the answer to it."""
        number, oldest_kept = _READ.unpack_from(request)
        rows = np.frombuffer(data, "<f4").reshape(-1, frames.tensor_at(request, _READ.size).row_length)
        self._rows = {each: kept for each, kept in self._rows.items() if each >= oldest_kept}
        self._rows[number] = rows
        highest = np.zeros(len(rows), TOP_ROW)
        for index, logits in enumerate(rows):
            tokens = top(logits, TOP_LOGITS)
            # A row with a NaN is left as zeros. None of those is above the floor, so the client asks for the row.
            if not np.isnan(logits.max()):
                highest[index] = (tokens, logits[tokens])
        return highest.tobytes()

    def answer_row(self, request: bytes) -> bytes:
        """Returns the answer to a ROW request. Raises LookupError if that row is not kept."""
        number, row = _ROW.unpack(request)
        return bytes(self._rows[number][row].tobytes())
