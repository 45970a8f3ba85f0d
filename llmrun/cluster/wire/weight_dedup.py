"""Carries a stream of bytes to a worker, with a hash in place of each piece of weights that it has already.

The sender gathers a window of the stream, offers the hashes of its weights, and hears which are known. So a load takes
a round trip per window, not per tensor. The receiver has read and verified a piece before it calls it known.
"""

import enum
import hashlib
import struct
from collections.abc import Callable

from llmrun.cluster.wire.frames import PIECE_BYTES, Readable, read
from llmrun.cluster.wire.weight_cache import WeightCache

_WINDOW_BYTES, _PLAIN_WINDOW_BYTES = 2**24, 2**18
_HEAD = struct.Struct("<BI")
_HASH_BYTES = 32


class _Kind(enum.IntEnum):
    PLAIN = 0
    OFFER = 1  # hashes; answered by a byte for each
    KNOWN = 2  # stands for the next piece of the offer
    NEW = 3  # is that piece


class Sender:
    def __init__(self, send: Callable[[bytes], object], answers: Readable) -> None:
        self._send, self._answers = send, answers
        self._plain: list[bytes] = []
        self._weights: list[tuple[bytes, bytes]] = []  # each with the plain bytes before it
        self._held_bytes = 0

    def write(self, data: bytes, is_weights: bool = False) -> None:
        """At most a piece."""
        if is_weights:
            self._weights.append((self._take_plain(), data))
        else:
            self._plain.append(data)
        self._held_bytes += len(data)
        if self._held_bytes >= (_WINDOW_BYTES if self._weights else _PLAIN_WINDOW_BYTES):
            self.flush()

    def flush(self) -> None:
        parcels = []
        if weights := self._weights:
            self._send(_parcel(_Kind.OFFER, b"".join(hashlib.sha256(piece).digest() for _, piece in weights)))
            for (plain, piece), known in zip(weights, read(self._answers, len(weights)), strict=True):
                parcels += [plain, _parcel(_Kind.KNOWN, b"") if known else _parcel(_Kind.NEW, piece)]
        self._weights, self._held_bytes = [], 0
        if data := b"".join((*parcels, self._take_plain())):
            self._send(data)

    def _take_plain(self) -> bytes:
        data, self._plain = b"".join(self._plain), []
        return _parcel(_Kind.PLAIN, data) if data else b""


class Receiver:
    def __init__(self, source: Readable, answer: Callable[[bytes], object], cache: WeightCache) -> None:
        self._source, self._answer, self._cache = source, answer, cache
        self._since = cache.now()
        self._offered: list[bytes | None] = []  # the last first
        self._data, self._at = b"", 0

    def read(self, size: int) -> bytes:
        parts = [self._data[self._at : self._at + size]]
        self._at += len(parts[0])
        while size := size - len(parts[-1]):
            self._data = self._next()
            parts.append(self._data[:size])
            self._at = len(parts[-1])
        return b"".join(parts)

    def _next(self) -> bytes:
        kind, size = _HEAD.unpack(read(self._source, _HEAD.size))
        if size > _WINDOW_BYTES + PIECE_BYTES:
            raise ConnectionError("it sent too long a parcel")
        data = read(self._source, size)
        if kind == _Kind.PLAIN:
            return data
        if kind == _Kind.OFFER:
            self._take_offer([data[at : at + _HASH_BYTES] for at in range(0, size, _HASH_BYTES)])
            return b""
        if self._offered and kind == _Kind.NEW:
            self._offered.pop()
            self._cache.put(data, spare_since=self._since)
            return data
        if self._offered and kind == _Kind.KNOWN and (piece := self._offered.pop()):
            return piece
        raise ConnectionError("it sent a parcel out of turn")

    def _take_offer(self, hashes: list[bytes]) -> None:
        self._offered, held_bytes = [], 0
        for each in hashes:
            self._offered.append(self._cache.get(each) if held_bytes < _WINDOW_BYTES else None)
            held_bytes += len(self._offered[-1] or b"")
        self._answer(bytes(map(bool, self._offered)))
        self._offered.reverse()


def _parcel(kind: _Kind, data: bytes) -> bytes:
    return _HEAD.pack(kind, len(data)) + data
