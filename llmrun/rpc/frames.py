"""This module reads and writes ggml's RPC frames, for all of llmrun that speaks RPC.

A request is a command, a length and a body. An answer is a length and a body. Answers come in the requests' order.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from llmrun.rpc.protocol import CAPABILITY_BYTES, Command

HEAD = struct.Struct("<BQ")  # a request's command, and the length of its body
LENGTH = struct.Struct("<Q")  # the length of an answer's body

ALLOCATION = struct.Struct("<IQ")  # ALLOC_BUFFER's request: the device's index, and the size
BUFFER = struct.Struct("<QQ")  # ALLOC_BUFFER's answer: the address, and the size
ADDRESS = struct.Struct("<Q")  # FREE_BUFFER's request
DEVICE_INDEX = struct.Struct("<I")  # GET_DEVICE_MEMORY's request, and the start of GET_ALLOC_SIZE's
DEVICE_MEMORY = struct.Struct("<QQ")  # GET_DEVICE_MEMORY's answer: the free bytes, and the total
SIZE = struct.Struct("<Q")  # GET_ALLOC_SIZE's answer

TENSOR_BYTES = 296  # of an `rpc_tensor`
RANGE = struct.Struct("<QQ")  # what follows the tensor in GET_TENSOR's request: an offset, and a size
RANGES = struct.Struct("<QQQ")  # the same in GET_TENSOR_2D's, with the number of such ranges
WRITE_OFFSET = struct.Struct("<xQ")  # what follows the tensor in SET_TENSOR's request, before the data
TENSOR_HEAD_BYTES = TENSOR_BYTES + WRITE_OFFSET.size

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
        Command.HELLO,
        Command.SET_TENSOR_HASH,
    }
)
# These have no effect that anybody could see before the next command of another kind, so they may wait for that.
DEFERRABLE = frozenset({Command.SET_TENSOR, Command.SET_TENSOR_2D, Command.INIT_TENSOR})
COMPUTING = frozenset({Command.GRAPH_COMPUTE, Command.GRAPH_RECOMPUTE})

_TENSOR = struct.Struct("<12xQI8xI12xII64xI104x64s4x")  # the fields of an `rpc_tensor` that `Tensor` is made from
_NAME_OFFSET = 228
_USE_COUNT_BYTES = 4  # its last field, which is 0 outside a graph
_OUTPUT_FLAG = 2  # GGML_TENSOR_FLAG_OUTPUT


class Tensor(NamedTuple):
    """Holds what llmrun reads of a tensor in a request."""

    buffer: int  # the address of its buffer on the worker
    row_length: int
    contiguous_bytes: int  # its size, if it has no gaps
    op: int
    name: bytes
    is_output: bool  # whether llama.cpp has marked it as a result of its graph


class Readable(Protocol):
    """A stream whose `read` returns fewer bytes than were asked for only at its end."""

    def read(self, size_bytes: int, /) -> bytes: ...


def tensor_at(body: bytes, offset: int = 0) -> Tensor:
    """Returns the tensor that a request's body has at that offset."""
    buffer, row_length, outer_length, outer_stride, op, flags, name = _TENSOR.unpack_from(body, offset)
    name = name.partition(b"\0")[0]
    return Tensor(buffer, row_length, outer_length * outer_stride, op, name, bool(flags & _OUTPUT_FLAG))


def named_tensor_in(graph: bytes, name: bytes) -> bytes | None:
    """Returns the `rpc_tensor` of that name in GRAPH_COMPUTE's body, which ends with an array of them."""
    at = len(graph)
    while (at := graph.rfind(name + b"\0", 0, at)) >= _NAME_OFFSET:
        start = at - _NAME_OFFSET
        if (len(graph) - start) % TENSOR_BYTES == 0:
            return graph[start : start + TENSOR_BYTES]
    return None


def whole_read(tensor: bytes) -> bytes:
    """Returns the body of a GET_TENSOR for all of an `rpc_tensor` without gaps."""
    return tensor[:-_USE_COUNT_BYTES] + bytes(_USE_COUNT_BYTES) + RANGE.pack(0, tensor_at(tensor).contiguous_bytes)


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


def request(command: int, body: bytes = b"") -> bytes:
    """Returns the frame of a request with that body."""
    return HEAD.pack(command, len(body)) + body


def hello() -> bytes:
    """Returns the request that opens a connection. It offers no RDMA, which would go round the socket."""
    return request(Command.HELLO, bytes(CAPABILITY_BYTES))


def answer(body: bytes) -> bytes:
    """Returns the frame of an answer with that body."""
    return LENGTH.pack(len(body)) + body


def read_head(source: Readable) -> tuple[int, int]:
    """Returns the next request's command, and the length of its body."""
    command, size_bytes = HEAD.unpack(read(source, HEAD.size))
    return command, size_bytes


def read_length(source: Readable) -> int:
    """Returns the length of the next answer's body."""
    (size_bytes,) = LENGTH.unpack(read(source, LENGTH.size))
    return int(size_bytes)


def read_answer(source: Readable) -> bytes:
    """Returns the next answer's body. The source must be trusted, since it names the length."""
    return read(source, read_length(source))
