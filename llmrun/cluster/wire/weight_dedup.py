"""This module carries a stream of bytes to a worker, and leaves out each piece of weights that the worker has cached.

The sender gathers a window of the stream, offers the hashes of its weights, and hears which are known. So a load takes
a round trip per window, not per tensor. The receiver has read and verified a piece before it calls it known.

The stream travels in packets: a kind, a length, and that many bytes.
"""

import enum
import hashlib
import struct
from collections.abc import Callable

from llmrun.cluster.wire.frames import PIECE_BYTES, Readable, read
from llmrun.cluster.wire.weight_cache import WeightCache

_WINDOW_BYTES = 2**24
_PLAIN_WINDOW_BYTES = 2**18  # A window without weights needs no round trip, so it is sent sooner.
_PACKET_HEAD = struct.Struct("<BI")
_HASH_BYTES = 32


class _Kind(enum.IntEnum):
    PLAIN = 0  # bytes that are never cached
    OFFER = 1  # hashes of pieces, answered by a byte for each, which is 1 if it is known
    KNOWN = 2  # an empty packet that stands for the next piece of the offer
    NEW = 3  # the next piece of the offer


class Sender:
    """Writes the client's end of the stream, from one thread. It may hold back what is written until `flush`."""

    def __init__(self, send: Callable[[bytes], object], answers: Readable) -> None:
        self._send = send
        self._answers = answers
        self._weights: list[tuple[bytes, bytes]] = []  # the plain packet before each piece, and the piece
        self._plain: list[bytes] = []  # what was written after the last piece of weights
        self._held_bytes = 0

    def write(self, data: bytes, *, is_weights: bool = False) -> None:
        """Appends PIECE_BYTES at most. Only weights are cached on the worker."""
        if is_weights:
            self._weights.append((self._take_plain_packet(), data))
        else:
            self._plain.append(data)
        self._held_bytes += len(data)
        window_bytes = _WINDOW_BYTES if self._weights else _PLAIN_WINDOW_BYTES
        if self._held_bytes >= window_bytes:
            self.flush()

    def flush(self) -> None:
        """Sends all that is held. If there are weights among it, this waits for one round trip."""
        packets = []
        if self._weights:
            hashes = b"".join(hashlib.sha256(piece).digest() for _, piece in self._weights)
            self._send(_packet(_Kind.OFFER, hashes))
            known = read(self._answers, len(self._weights))
            for (plain_packet, piece), is_known in zip(self._weights, known, strict=True):
                packets.append(plain_packet)
                packets.append(_packet(_Kind.KNOWN, b"") if is_known else _packet(_Kind.NEW, piece))
        packets.append(self._take_plain_packet())
        self._weights = []
        self._held_bytes = 0
        if data := b"".join(packets):
            self._send(data)

    def _take_plain_packet(self) -> bytes:
        data = b"".join(self._plain)
        self._plain = []
        return _packet(_Kind.PLAIN, data) if data else b""


class Receiver:
    """Reads the worker's end of the stream, from one thread. It returns the bytes that were written to the `Sender`."""

    def __init__(self, source: Readable, answer: Callable[[bytes], object], cache: WeightCache) -> None:
        self._source = source
        self._answer = answer
        self._cache = cache
        self._started_at = cache.now()
        self._offered: list[bytes | None] = []  # each piece still to come, if it is cached; the next one is last
        self._data = b""  # of the current packet
        self._offset = 0  # of its first unread byte

    def read(self, size_bytes: int) -> bytes:
        """Returns exactly that many bytes. Raises ConnectionError if the stream ends or breaks the protocol."""
        part = self._data[self._offset : self._offset + size_bytes]
        self._offset += len(part)
        parts = [part]
        missing_bytes = size_bytes - len(part)
        while missing_bytes:
            self._data = self._read_packet()
            part = self._data[:missing_bytes]
            self._offset = len(part)
            parts.append(part)
            missing_bytes -= len(part)
        return b"".join(parts)

    def _read_packet(self) -> bytes:
        """Returns the bytes of the stream that the next packet stands for."""
        kind, size_bytes = _PACKET_HEAD.unpack(read(self._source, _PACKET_HEAD.size))
        if size_bytes > _WINDOW_BYTES + PIECE_BYTES:
            raise ConnectionError("it sent too long a packet")
        data = read(self._source, size_bytes)
        if kind == _Kind.PLAIN:
            return data
        if kind == _Kind.OFFER:
            self._answer_offer([data[at : at + _HASH_BYTES] for at in range(0, size_bytes, _HASH_BYTES)])
            return b""
        if self._offered:
            cached = self._offered.pop()
            if kind == _Kind.NEW:
                self._cache.put(data, spare_since=self._started_at)
                return data
            if kind == _Kind.KNOWN and cached:
                return cached
        raise ConnectionError("it sent a packet out of order")

    def _answer_offer(self, hashes: list[bytes]) -> None:
        """Reads the known pieces into memory, where no eviction can reach them, up to a window's worth."""
        self._offered = []
        held_bytes = 0
        for digest in hashes:
            piece = self._cache.get(digest) if held_bytes < _WINDOW_BYTES else None
            self._offered.append(piece)
            if piece:
                held_bytes += len(piece)
        self._answer(bytes(piece is not None for piece in self._offered))
        self._offered.reverse()


def _packet(kind: _Kind, data: bytes) -> bytes:
    return _PACKET_HEAD.pack(kind, len(data)) + data
