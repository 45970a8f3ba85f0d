"""This module carries a stream of bytes to a worker, and leaves out each piece of weights that the worker has.

The sender gathers a window of the stream, offers the hashes of its weights, and hears which are known. So a load takes
a round trip per window, not per tensor. The receiver has read and verified a piece before it calls it known, whether
from its cache or from its own copy of the model's file.

The stream travels in packets: a kind, a length, and that many bytes.
"""

import contextlib
import enum
import hashlib
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from llmrun.cluster.wire.weight_cache import WeightCache
from llmrun.rpc.frames import PIECE_BYTES, Readable, read

_WINDOW_BYTES = 2**24
_PLAIN_WINDOW_BYTES = 2**18  # A window without weights needs no round trip, so it is sent sooner.
_PACKET_HEAD = struct.Struct("<BI")
_PLACE = struct.Struct("<QQI")
_HASH_BYTES = 32
_QUICKEST = 1  # of zlib's levels


class Place(NamedTuple):
    """Says where a piece lies in a model's file. The file goes by its size, since its name differs between machines."""

    file_bytes: int
    offset: int
    size_bytes: int


NOWHERE = Place(0, 0, 0)

FindInFiles = Callable[[Place, bytes], bytes | None]
"""Returns the piece at that place in one of this machine's models, if its SHA-256 is the one given."""


class _Kind(enum.IntEnum):
    PLAIN = 0  # bytes that are never cached
    OFFER = 1  # hashes of pieces, answered by a byte for each, which is 1 if it is known
    KNOWN = 2  # an empty packet that stands for the next piece of the offer
    NEW = 3  # the next piece of the offer
    PLACES = 4  # a place for each piece of the offer that follows
    DEFLATED = 5  # a PLAIN packet's bytes, compressed by zlib


class Sender:
    """Writes the client's end of the stream, from one thread. It may hold back what is written until `flush`.

    `exchange` sends some bytes, and returns that many bytes of the worker's answer.
    """

    def __init__(
        self, send: Callable[[bytes], object], exchange: Callable[[bytes, int], bytes], has_feature: bool = False
    ) -> None:
        self._send = send
        self._exchange = exchange
        self._has_feature = has_feature
        self._weights: list[tuple[bytes, bytes, Place]] = []  # each piece, after the plain packet before it
        self._plain: list[bytes] = []  # what was written after the last piece of weights
        self._held_bytes = 0

    def write(self, data: bytes) -> None:
        """Appends PIECE_BYTES at most, which the worker will not store."""
        self._plain.append(data)
        self._count(len(data))

    def write_graph(self, data: bytes) -> None:
        """Appends PIECE_BYTES at most of a graph, compressed. Each new shape of step sends one."""
        if not self._has_feature:
            self.write(data)
            return
        self.settle()
        self._send(self._take_plain_packet() + _packet(_Kind.DEFLATED, zlib.compress(data, _QUICKEST)))
        self._held_bytes = 0

    def write_weights(self, data: bytes, place: Place = NOWHERE) -> None:
        """Appends PIECE_BYTES at most, which the worker may have, and will otherwise cache."""
        self._weights.append((self._take_plain_packet(), data, place))
        self._count(len(data))

    def settle(self) -> None:
        """Makes sure that no offer comes between what was written so far and the next request's answer."""
        if self._weights:
            self.flush()

    def flush(self) -> None:
        """Sends all that is held. If there are weights among it, this waits for one round trip."""
        packets = []
        if self._weights:
            known = self._exchange(self._offer(), len(self._weights))
            for (plain_packet, piece, _), is_known in zip(self._weights, known, strict=True):
                packets.append(plain_packet)
                packets.append(_packet(_Kind.KNOWN, b"") if is_known else _packet(_Kind.NEW, piece))
        packets.append(self._take_plain_packet())
        self._weights = []
        self._held_bytes = 0
        if data := b"".join(packets):
            self._send(data)

    def _count(self, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        window_bytes = _WINDOW_BYTES if self._weights else _PLAIN_WINDOW_BYTES
        if self._held_bytes >= window_bytes:
            self.flush()

    def _offer(self) -> bytes:
        offer = _packet(_Kind.OFFER, b"".join(hashlib.sha256(piece).digest() for _, piece, _ in self._weights))
        if not self._has_feature:
            return offer
        return _packet(_Kind.PLACES, b"".join(_PLACE.pack(*place) for _, _, place in self._weights)) + offer

    def _take_plain_packet(self) -> bytes:
        data = b"".join(self._plain)
        self._plain = []
        return _packet(_Kind.PLAIN, data) if data else b""


class Receiver:
    """Reads the worker's end of the stream, from one thread. It returns the bytes that were written to the `Sender`."""

    def __init__(
        self,
        source: Readable,
        answer: Callable[[bytes], object],
        cache: WeightCache,
        find_in_files: FindInFiles = lambda place, digest: None,
    ) -> None:
        self._source = source
        self._answer = answer
        self._cache = cache
        self._find_in_files = find_in_files
        self._started_at = cache.now()
        self._places: list[Place] = []  # of the next offer's pieces
        self._offered: list[bytes | None] = []  # each piece still to come, if it is known; the next one is last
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
        if kind == _Kind.DEFLATED:
            return _inflated(data)
        if kind == _Kind.PLACES and size_bytes % _PLACE.size == 0:
            self._places = [Place(*fields) for fields in _PLACE.iter_unpack(data)]
            return b""
        if kind == _Kind.OFFER:
            self._answer_offer([data[at : at + _HASH_BYTES] for at in range(0, size_bytes, _HASH_BYTES)])
            return b""
        if self._offered:
            known = self._offered.pop()
            if kind == _Kind.NEW:
                self._cache.put(data, spare_since=self._started_at)
                return data
            if kind == _Kind.KNOWN and known:
                return known
        raise ConnectionError("it sent a packet out of order")

    def _answer_offer(self, hashes: list[bytes]) -> None:
        """Reads the known pieces into memory, where no eviction can reach them, up to a window's worth."""
        places = iter(self._places)
        self._places = []
        self._offered = []
        held_bytes = 0
        for digest in hashes:
            piece = self._find(next(places, NOWHERE), digest) if held_bytes < _WINDOW_BYTES else None
            self._offered.append(piece)
            if piece:
                held_bytes += len(piece)
        self._answer(bytes(piece is not None for piece in self._offered))
        self._offered.reverse()

    def _find(self, place: Place, digest: bytes) -> bytes | None:
        """Looks in the files first, so that the cache's copy of a piece that they have grows old and is evicted."""
        in_file = self._find_in_files(place, digest) if 0 < place.size_bytes <= PIECE_BYTES else None
        return in_file or self._cache.get(digest)


def _inflated(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    with contextlib.suppress(zlib.error):
        inflated = inflater.decompress(data, PIECE_BYTES + 1)
        if inflater.eof:
            return inflated
    raise ConnectionError("it sent a damaged packet")


def _packet(kind: _Kind, data: bytes) -> bytes:
    return _PACKET_HEAD.pack(kind, len(data)) + data
