"""Chooses the sizes of the models and steps on which a device is timed."""

import math
from dataclasses import dataclass, replace

from llmrun.config.context_params import ContextParams
from llmrun.config.units import MIB
from llmrun.planning.profile.sizing import F32_BYTES, Survey
from llmrun.planning.search.topology import Link
from llmrun.store.synthetic_gguf import LlamaShape
from llmrun.types.devices import Device

_LEAST_ROOM_BYTES = 16 * MIB  # what the smallest models take, with their buffers
_CPU_ROOM_BYTES = 176 * MIB
_GPU_ROOM_BYTES = 1280 * MIB


@dataclass(frozen=True)
class Benchmark:
    """Holds what the synthetic models have in common with the real one, so that their figures hold for it."""

    context_params: ContextParams  # for its threads and its kind of attention
    weight_type: int  # a ggml type
    width: int


def benchmark_of(survey: Survey, context_params: ContextParams) -> Benchmark:
    """Returns a model's benchmark. Its width is rounded to a power of two, so that similar models share figures."""
    model_width = survey.sizes.activation_bytes // F32_BYTES
    width = 2 ** round(math.log2(model_width))
    return Benchmark(context_params, survey.weight_type, min(4096, max(512, width)))


@dataclass(frozen=True)
class Trial:
    """The sizes at which one device runs a benchmark, within `room_bytes`."""

    device: Device
    link: Link
    benchmark: Benchmark
    room_bytes: int
    is_slow_gpu: bool = False

    def for_slow_gpu(self) -> "Trial":
        """Returns the trial at a CPU's sizes, which keep a slow GPU busy too."""
        return replace(self, room_bytes=min(self.room_bytes, _CPU_ROOM_BYTES), is_slow_gpu=True)

    @property
    def is_large(self) -> bool:
        """Whether it has the larger sizes that a GPU needs to be busy."""
        return not self.device.is_processor and self.room_bytes >= 1024 * MIB

    @property
    def prefill_tokens(self) -> int:
        """The tokens in a step of prefill."""
        if self.device.is_processor or self.is_slow_gpu:
            return 64
        return min(512, max(64, self.room_bytes // MIB))

    @property
    def depth(self) -> int:
        """The tokens in the KV cache when attention is timed."""
        return 4096 if self.is_large else 1024

    @property
    def weight_type(self) -> int:
        """The benchmark's ggml type, or Q8_0 for one whose sizes the gguf package doesn't know."""
        import gguf

        wanted = self.benchmark.weight_type
        return wanted if wanted in gguf.GGML_QUANT_SIZES else int(gguf.GGMLQuantizationType.Q8_0)

    def wide_model(self) -> LlamaShape:
        """Returns as many blocks as fit beside the thin model. They are narrower than the benchmark's if none would."""
        import gguf

        weights_per_group, bytes_per_group = gguf.GGML_QUANT_SIZES[self.weight_type]
        bytes_per_weight = bytes_per_group / weights_per_group
        room_bytes = self.room_bytes * (0.5 if self.is_large else 0.8) - _LEAST_ROOM_BYTES / 2

        def blocks_that_fit(width: int) -> int:
            weights = 11.5 * width**2  # 2.5 in attention and 9 in the feed-forward network
            kv_bytes = 512 * width
            return int(room_bytes / (weights * bytes_per_weight + kv_bytes))

        width = self.benchmark.width
        while blocks_that_fit(width) < 1 and width > 256:
            width //= 2
        blocks = min(64, max(1, blocks_that_fit(width)))
        return _shape(blocks, width, hidden=3 * width, heads=width // 64, kv_heads=width // 256, head_size=64)

    def thin_model(self) -> LlamaShape:
        if self.is_large:
            return _shape(blocks=12, width=256, hidden=256, heads=32, kv_heads=8, head_size=128)
        blocks = min(6, self.room_bytes // _LEAST_ROOM_BYTES)
        return _shape(blocks, width=256, hidden=256, heads=8, kv_heads=2, head_size=64)


def trial_for(device: Device, link: Link, benchmark: Benchmark, limit_bytes: float) -> Trial | None:
    """Returns the device's trial, or None if it has too little memory to be timed."""
    room_bytes = int(min(limit_bytes, _CPU_ROOM_BYTES if device.is_processor else _GPU_ROOM_BYTES))
    return Trial(device, link, benchmark, room_bytes) if room_bytes >= _LEAST_ROOM_BYTES else None


def _shape(blocks: int, width: int, hidden: int, heads: int, kv_heads: int, head_size: int) -> LlamaShape:
    vocabulary_size = 256  # so that the output layer costs next to nothing
    return LlamaShape(blocks, width, hidden, heads, kv_heads, head_size, vocabulary_size)
