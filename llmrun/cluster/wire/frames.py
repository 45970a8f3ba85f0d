"""This module reads and writes ggml's RPC frames, for both ends of the tunnel.

A request is a command, a length and a body. An answer is a length and a body. ggml's client waits for each answer
before it sends more, so one thread can relay both directions.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Protocol

from llmrun.rpc.protocol import Command

HEAD = struct.Struct("<BQ")  # a request's command, and the length of its body
LENGTH = struct.Struct("<Q")  # the length of an answer's body

ALLOCATION = struct.Struct("<IQ")  # ALLOC_BUFFER's request: the device's index, and the size
BUFFER = struct.Struct("<QQ")  # ALLOC_BUFFER's answer: the address, and the size
ADDRESS = struct.Struct("<Q")  # FREE_BUFFER's request
DEVICE_INDEX = struct.Struct("<I")  # GET_DEVICE_MEMORY's request
DEVICE_MEMORY = struct.Struct("<QQ")  # GET_DEVICE_MEMORY's answer: the free bytes, and the total

TENSOR_HEAD_BYTES = 305  # of a SET_TENSOR's body, before its data
TENSOR_BUFFER = struct.Struct("<12xQ")  # the address of that tensor's buffer

PIECE_BYTES = 2**22  # A longer body is read, hashed and cached in pieces of this size.
READ_BUFFER_BYTES = 2**16

# ggml's server answers these, and no others.
ANSWERED = frozenset(
    {
        Command.ALLOC_BUFFER,
        Command.BUFFER_GET_BASE,
        Command.COPY_TENSOR,
        Command.DEVICE_COUNT,
        Command.GET_ALIGNMENT,
        Command.GET_ALLOC_SIZE,
        Command.GET_DEVICE_MEMORY,
        Command.GET_MAX_SIZE,
        Command.GET_TENSOR,
        Command.GET_TENSOR_2D,
    }
)
# These have no effect that anybody could see before the next command of another kind, so they may wait for that.
DEFERRABLE = frozenset({Command.SET_TENSOR, Command.SET_TENSOR_2D, Command.INIT_TENSOR})
# A worker passes only these to ggml. `Command` leaves out ggml's own cache of tensors, and the commands that link
# workers directly, which would go round the tunnel.
ALLOWED = frozenset(Command) - {Command.HELLO}


class Readable(Protocol):
    """A stream whose `read` returns fewer bytes than were asked for only at its end."""

    def read(self, size_bytes: int, /) -> bytes: ...


def read(source: Readable, size_bytes: int) -> bytes:
    """Returns exactly that many bytes. Raises ConnectionError if the stream ends first."""
    data = source.read(size_bytes)
    if len(data) < size_bytes:
        raise ConnectionError("it closed the connection")
    return data


def pieces(source: Readable, size_bytes: int) -> Iterator[bytes]:
    """Yields exactly that many bytes, PIECE_BYTES at a time."""
    for start in range(0, size_bytes, PIECE_BYTES):
        yield read(source, min(PIECE_BYTES, size_bytes - start))


def answer(body: bytes) -> bytes:
    """Returns the frame of an answer with that body."""
    return LENGTH.pack(len(body)) + body


def pass_answer(source: Readable, send: Callable[[bytes], object]) -> bytes:
    """Copies one answer from `source` to `send`, and returns the first piece of its body."""
    head = read(source, LENGTH.size)
    (size_bytes,) = LENGTH.unpack(head)
    first = read(source, min(size_bytes, PIECE_BYTES))
    send(head + first)
    for piece in pieces(source, size_bytes - len(first)):
        send(piece)
    return first
