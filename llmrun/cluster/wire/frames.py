"""ggml's RPC as both ends of the tunnel read it. A client waits for each answer before it sends more."""

import struct
from collections.abc import Callable, Iterator
from typing import Protocol

from llmrun.rpc.protocol import Command

HEAD = struct.Struct("<BQ")  # of a request: its command and length. An answer has only a length.
LENGTH = struct.Struct("<Q")
ALLOCATION = struct.Struct("<IQ")  # a request's device and size
BUFFER = struct.Struct("<QQ")  # its answer's address and size

TENSOR_HEAD_BYTES = 305  # of a SET_TENSOR, before its data
TENSOR_BUFFER = struct.Struct("<12xQ")  # the address of that tensor's buffer

PIECE_BYTES = 2**22

ANSWERED = frozenset(
    (
        *(Command.ALLOC_BUFFER, Command.BUFFER_GET_BASE, Command.COPY_TENSOR, Command.DEVICE_COUNT, Command.GET_TENSOR),
        *(Command.GET_ALIGNMENT, Command.GET_ALLOC_SIZE, Command.GET_DEVICE_MEMORY, Command.GET_MAX_SIZE),
        Command.GET_TENSOR_2D,
    )
)
# These have no effect that anybody could see before the next command of another kind, and travel with that.
UNHURRIED = frozenset((Command.SET_TENSOR, Command.SET_TENSOR_2D, Command.INIT_TENSOR))
# Not among them: the commands that link workers directly, and ggml's own cache of tensors.
ALLOWED = frozenset(Command) - {Command.HELLO}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read(source: Readable, size: int) -> bytes:
    if len(data := source.read(size)) < size:
        raise ConnectionError("it closed the connection")
    return data


def pieces(source: Readable, size: int) -> Iterator[bytes]:
    for start in range(0, size, PIECE_BYTES):
        yield read(source, min(PIECE_BYTES, size - start))


def answer(body: bytes) -> bytes:
    return LENGTH.pack(len(body)) + body


def pass_answer(source: Readable, send: Callable[[bytes], object]) -> bytes:
    """Returns its first piece."""
    (size,) = LENGTH.unpack(head := read(source, LENGTH.size))
    send(head + (first := read(source, min(size, PIECE_BYTES))))
    for piece in pieces(source, size - len(first)):
        send(piece)
    return first
