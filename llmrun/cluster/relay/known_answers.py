"""This module answers two of ggml's questions from a worker's earlier answers, since each would drain the pipeline."""

from llmrun.rpc import frames
from llmrun.rpc.protocol import Command


class KnownAnswers:
    """Remembers what one worker has answered. One thread calls it.

    GET_ALLOC_SIZE asks whether an operation needs more memory than its result takes. llama.cpp asks it for a context's
    largest and smallest steps before it runs any, and a device that needed no more for those is not asked again.
    COPY_TENSOR succeeds or fails by the kinds of its two buffers.
    """

    def __init__(self) -> None:
        # The most that was needed beyond a result's size, by the device's index, the operation and its rows' length.
        self._extra_bytes: dict[tuple[int, int, int], int] = {}
        self._copies: dict[tuple[int, int], bytes] = {}  # by the two buffers

    def recall(self, command: int, body: bytes) -> bytes | None:
        """Returns the answer to a request within a step, if it is known."""
        if command == Command.COPY_TENSOR:
            return self._copies.get(_buffers(body))
        if command == Command.GET_ALLOC_SIZE:
            kind, _ = _sized(body)
            extras = [extra for each, extra in self._extra_bytes.items() if each[:2] == kind[:2]]
            if extras and not any(extras):
                return frames.SIZE.pack(0)  # ggml then takes the tensor's own size
        return None

    def size_at_any_depth(self, body: bytes) -> bytes:
        """Returns the answer for ggml to a GET_ALLOC_SIZE within a step, once the worker's has been learnt.

        ggml keeps it for every later step of that size, although attention may need more memory in a fuller cache.
        So it includes the most that the operation has needed, which was for the largest step in a full cache.
        """
        kind, own_bytes = _sized(body)
        return frames.SIZE.pack(own_bytes + self._extra_bytes[kind])

    def learn(self, command: int, body: bytes, answer: bytes) -> None:
        if command == Command.COPY_TENSOR:
            self._copies[_buffers(body)] = answer
        elif command == Command.GET_ALLOC_SIZE:
            kind, own_bytes = _sized(body)
            (size_bytes,) = frames.SIZE.unpack(answer)
            self._extra_bytes[kind] = max(size_bytes - own_bytes, self._extra_bytes.get(kind, 0))
        elif command == Command.ALLOC_BUFFER:  # it may have the address of one that was freed
            self._copies.clear()


def _buffers(body: bytes) -> tuple[int, int]:
    return frames.tensor_at(body).buffer, frames.tensor_at(body, frames.TENSOR_BYTES).buffer


def _sized(body: bytes) -> tuple[tuple[int, int, int], int]:
    """Returns the kind of result that a GET_ALLOC_SIZE asks about, and that result's own size."""
    (device,) = frames.DEVICE_INDEX.unpack_from(body)
    tensor = frames.tensor_at(body, frames.DEVICE_INDEX.size)
    return (device, tensor.op, tensor.row_length), tensor.contiguous_bytes
