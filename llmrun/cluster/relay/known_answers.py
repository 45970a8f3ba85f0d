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
        self._needs_more: dict[tuple[int, int], bool] = {}  # by the device's index and the operation
        self._copies: dict[tuple[int, int], bytes] = {}  # by the two buffers

    def recall(self, command: int, body: bytes) -> bytes | None:
        """Returns the answer to a request within a step, if it is known."""
        if command == Command.COPY_TENSOR:
            return self._copies.get(_buffers(body))
        if command == Command.GET_ALLOC_SIZE:
            device, tensor = _sized(body)
            if self._needs_more.get((device, tensor.op)) is False:
                return frames.SIZE.pack(0)  # ggml then takes the tensor's own size
        return None

    def learn(self, command: int, body: bytes, answer: bytes) -> None:
        if command == Command.COPY_TENSOR:
            self._copies[_buffers(body)] = answer
        elif command == Command.GET_ALLOC_SIZE:
            device, tensor = _sized(body)
            is_more = answer != frames.SIZE.pack(tensor.contiguous_bytes)
            self._needs_more[device, tensor.op] = is_more or self._needs_more.get((device, tensor.op), False)
        elif command == Command.ALLOC_BUFFER:  # it may have the address of one that was freed
            self._copies.clear()


def _buffers(body: bytes) -> tuple[int, int]:
    return frames.tensor_at(body).buffer, frames.tensor_at(body, frames.TENSOR_BYTES).buffer


def _sized(body: bytes) -> tuple[int, frames.Tensor]:
    (device,) = frames.DEVICE_INDEX.unpack_from(body)
    return device, frames.tensor_at(body, frames.DEVICE_INDEX.size)
