"""Gives the profiler what it needs of ggml: a model of zeros that costs no upload, and timed transfers."""

import contextlib
import ctypes
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llmrun.config.units import KIB, MIB
from llmrun.errors import OutOfMemoryError
from llmrun.native.devices import buffer_type
from llmrun.native.graph import Tensor
from llmrun.native.library import GgufParams, InitParams, ggml, llama
from llmrun.native.model import NativeModel
from llmrun.types.devices import Device

_GGML_TYPE_I8 = 24
_JITTER_S = 0.0015
_SLOW_ROUND_TRIP_S = 0.005  # on such a link, fewer round trips are timed
_TINY_BYTES = 4


class ZeroModel(NativeModel):
    """A model that takes only the header from its file, and has each device clear the weights where they are.

    A CPU doesn't repack such weights.
    """

    def _load(self, path: Path, struct: Any) -> int:
        cleared = set()

        def fill(address: int, _: object) -> None:
            tensor = Tensor.from_address(address)
            if tensor.buffer not in cleared:
                cleared.add(tensor.buffer)
                ggml.ggml_backend_buffer_clear(tensor.buffer, 0)
            if tensor.name.startswith(b"rope_freqs"):  # divisors, which llama.cpp adds to such a model
                ones = (ctypes.c_float * tensor.ne[0])(*[1.0] * tensor.ne[0])
                ggml.ggml_backend_tensor_set(address, ones, 0, ctypes.sizeof(ones))

        header = ggml.gguf_init_from_file(os.fsencode(path), GgufParams(no_alloc=True))
        return llama.llama_model_init_from_user(header, llama.llama_model_set_tensor_data_t(fill), None, struct) or 0


def time_transfers(
    device: Device, limit_bytes: float, known: tuple[float, float] | None = None, keep_buffer: bool = False
) -> tuple[float, float, float]:
    """Returns the round trip in seconds, then the bytes a second to the device and from it.

    A `known` rate that a short transfer bears out is kept, which spares some megabytes at each load.
    With `keep_buffer`, the bytes that were sent stay on the device for as long as this process lives.
    """
    enough_bytes = 4 * MIB if device.worker else 32 * MIB
    most_bytes = int(max(4 * KIB, min(limit_bytes, enough_bytes)))
    known_up, known_down = known or (0, 0)
    with _transfers(device, most_bytes, keep_buffer) as exchange:
        trips = 9 if exchange(_TINY_BYTES, _TINY_BYTES) > _SLOW_ROUND_TRIP_S else 21
        round_trip_s = statistics.median(exchange(_TINY_BYTES, _TINY_BYTES) for _ in range(trips))
        up = _bytes_per_s(lambda count: exchange(count, _TINY_BYTES), round_trip_s, most_bytes, known_up)
        down = _bytes_per_s(lambda count: exchange(_TINY_BYTES, count), round_trip_s, most_bytes, known_down)
    return round_trip_s, up, down


def _bytes_per_s(transfer: Callable[[int], float], round_trip_s: float, most_bytes: int, known_rate: float) -> float:
    """Times ever larger transfers in one direction, until one takes long enough to tell the rate."""

    def time_bytes(count: int) -> float:
        return transfer(count) - round_trip_s

    count = min(most_bytes, 128 * KIB)
    if known_rate:
        seconds = min(time_bytes(count) for _ in range(3))
        expected_s = count / known_rate
        if abs(seconds - expected_s) < max(_JITTER_S, expected_s / 3):
            return known_rate
    long_enough_s = max(0.01, round_trip_s / 2)
    while (seconds := time_bytes(count)) < long_enough_s and count < most_bytes:
        count = min(most_bytes, 4 * count)
    again = [time_bytes(count) for _ in range(2)]  # TCP starts slowly
    return count / max(1e-5, min(seconds, *again))


@contextlib.contextmanager
def _transfers(device: Device, most_bytes: int, keep_buffer: bool) -> Iterator[Callable[[int, int], float]]:
    """Yields a function that sends the device some bytes, reads some back, and returns how long that took."""
    context = ggml.ggml_init(InitParams(mem_size=4096, no_alloc=True))
    tensor = ggml.ggml_new_tensor_1d(context, _GGML_TYPE_I8, most_bytes)
    if not (buffer := ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type(device))):
        raise OutOfMemoryError(f"{device.name} has no memory left. Free some, or leave it out.", device.name, 0)
    data = ctypes.create_string_buffer(os.urandom(most_bytes))  # zeros would flatter a link that compresses

    def exchange(up_bytes: int, down_bytes: int) -> float:
        started = time.perf_counter()
        ggml.ggml_backend_tensor_set(tensor, data, 0, up_bytes)
        ggml.ggml_backend_tensor_get(tensor, data, 0, down_bytes)
        return time.perf_counter() - started

    try:
        yield exchange
    finally:
        if not keep_buffer:
            ggml.ggml_backend_buffer_free(buffer)
        ggml.ggml_free(context)
