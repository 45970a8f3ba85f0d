"""Keeps the rows of recently encoded images in RAM, for prompts that have the same image after another start."""

import collections
from collections.abc import Container, Hashable

from llmrun.config.units import MIB
from llmrun.types.batch import Rows

_MOST_BYTES = 256 * MIB


class EncoderCache:
    """Holds rows by their chunks' keys, and drops the least recently used. Only the decode thread calls it."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._rows: collections.OrderedDict[Hashable, Rows] = collections.OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._rows

    def get(self, key: Hashable) -> Rows:
        self._rows.move_to_end(key)
        return self._rows[key]

    def put(self, key: Hashable, rows: Rows, needed: Container[Hashable]) -> None:
        """Adds a chunk's rows. The `needed` ones, which requests are about to read, stay even beyond the bound."""
        self._rows[key] = rows
        size_bytes = sum(each.nbytes for each in self._rows.values())
        for oldest in [each for each in self._rows if each not in needed]:
            if size_bytes <= self._most_bytes:
                return
            size_bytes -= self._rows.pop(oldest).nbytes

    def clear(self) -> None:
        self._rows.clear()
