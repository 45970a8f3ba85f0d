"""Times devices by running llama.cpp on two small models of zeros.

The wide model is too large for a cache, and gives the cost of weights. The thin one has almost none, and gives the cost
of an operation as such, and of attention by its speed at two depths. Devices take turns, so that a slow spell of a
machine that they share slows all alike.
"""

import contextlib
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from llmrun.config.context_params import ContextParams
from llmrun.config.model_params import ModelParams
from llmrun.config.units import MIB
from llmrun.native.bench import ZeroModel
from llmrun.native.context import Context
from llmrun.native.graph import Work, read_graph
from llmrun.native.model import NativeModel
from llmrun.planning.search.placement_cost import SENT_BYTES_PER_NODE
from llmrun.planning.search.topology import Link, Speed
from llmrun.store.synthetic_gguf import LlamaShape, write_llama
from llmrun.types.batch import Span
from llmrun.types.devices import Device
from llmrun.types.layout import Layout

_ROUNDS, _BURST_STEPS, _BURST_S = 3, 7, 0.06
_F16 = 1
_MOST_BYTES_PER_S = 3e12
_LEAST_BYTES = 16 * MIB  # that the smallest models take, with their buffers

Alive = Callable[[Device | None], None]
"""Is told which device is about to be waited for, if any."""


@dataclass(frozen=True)
class Trial:
    """How one device is timed. Its figures hold for models of about this width, with weights of this ggml type."""

    device: Device
    link: Link
    shape: ContextParams
    weight_type: int
    width: int
    room_bytes: int

    @property
    def tokens(self) -> int:
        return 64 if self.device.is_processor else min(512, max(64, self.room_bytes // MIB))

    @property
    def depth(self) -> int:
        return 1024 if self.device.is_processor or self.room_bytes < 1024 * MIB else 4096

    def wide(self, bytes_per_weight: float) -> LlamaShape:
        width, room = self.width, self.room_bytes * (0.5 if self.depth > 1024 else 0.8) - _LEAST_BYTES / 2
        while (blocks := int(room / (11.5 * width**2 * bytes_per_weight + 512 * width))) < 1 and width > 256:
            width //= 2
        return LlamaShape(min(64, max(1, blocks)), width, 3 * width, width // 64, width // 256, 64, 256)

    def thin(self) -> LlamaShape:
        if self.depth > 1024:  # a GPU needs that much to be busy
            return LlamaShape(12, 256, 256, 32, 8, 128, 256)
        return LlamaShape(min(6, self.room_bytes // _LEAST_BYTES), 256, 256, 8, 2, 64, 256)


def trial_width(model_width: int) -> int:
    return min(4096, max(512, 1 << max(0, round(math.log2(model_width)))))


def trial_for(
    device: Device, link: Link, shape: ContextParams, weight_type: int, width: int, limit_bytes: float
) -> Trial | None:
    """None if the device has too little memory to be timed."""
    room_bytes = int(min(limit_bytes, (176 if device.is_processor else 1280) * MIB))
    return Trial(device, link, shape, weight_type, width, room_bytes) if room_bytes >= _LEAST_BYTES else None


def time_devices(trials: Sequence[Trial], alive: Alive) -> list[Speed]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llmrun-")))
        runs = [_runs(trial, folder / f"{at}.gguf", stack, alive) for at, trial in enumerate(trials)]
        for _ in range(_ROUNDS):
            for run in itertools.chain(*runs):
                run.visit()
        # The thin model's steps are so short that a link's jitter, which only ever adds time, would swamp their median.
        return [
            _speed(trial, wide.figures(0.5), shallow.figures(0.25), deep.figures(0.25))
            for trial, (wide, shallow, deep) in zip(trials, runs, strict=True)
        ]


class _Run:
    """One model at one depth."""

    def __init__(self, trial: Trial, context: Context, depth: int, alive: Alive) -> None:
        self._trial, self._context, self._depth, self._alive = trial, context, depth, alive
        self._bursts: dict[int, list[list[float]]] = {1: [], trial.tokens: []}
        for start in range(0, depth, trial.tokens):
            self._step_s(start, trial.tokens, logits=False)

    def visit(self) -> None:
        # It begins with a new shape, so it reuses no graph that another context on the worker may have spoilt.
        for tokens, bursts in self._bursts.items():
            burst = [self._step_s(self._depth, tokens)]
            while len(burst) < _BURST_STEPS and sum(burst[tokens == 1 :]) < _BURST_S:
                burst.append(self._step_s(self._depth, tokens))
            bursts.append(burst)

    def figures(self, quantile: float) -> "_Figures":
        """It ends the run."""
        parts = read_graph(self._context.pointer, self._context.cells).work.values()
        work = Work(**{name: sum(vars(part)[name] for part in parts) for name in vars(Work())})
        sent_bytes = (work.nodes + work.views) * SENT_BYTES_PER_NODE * bool(self._trial.device.worker)

        def seconds(bursts: list[list[float]]) -> float:
            # A burst's first step sends its graph too, so it counts only where there is no other.
            alone = [max(first / 2, first - sent_bytes / self._trial.link.up_bytes_per_s) for first, *_ in bursts]
            values = sorted([each for _, *rest in bursts for each in rest] or alone)
            return values[int(len(values) * quantile)]

        return _Figures(work, *map(seconds, self._bursts.values()))

    def _step_s(self, start: int, tokens: int, logits: bool = True) -> float:
        """On the device, without the link."""
        self._alive(self._trial.device)
        self._context.rewind(0, start)
        started = time.perf_counter()
        self._context.decode([Span(0, start, [0] * tokens, logits)])
        seconds, link = time.perf_counter() - started, self._trial.link
        mask_bytes = 2 * tokens * -(-(start + tokens) // 256) * 256
        return seconds - link.round_trip_s - mask_bytes / link.up_bytes_per_s


class _Figures(NamedTuple):
    work: Work
    decode_s: float
    prefill_s: float


def _runs(trial: Trial, path: Path, stack: contextlib.ExitStack, alive: Alive) -> tuple[_Run, _Run, _Run]:
    """The wide model, then the thin one at both depths."""
    import gguf

    device = trial.device
    kind = trial.weight_type if trial.weight_type in gguf.GGML_QUANT_SIZES else gguf.GGMLQuantizationType.Q8_0
    # With the embeddings on a worker too, a step sends it little more than token ids.
    embeddings = (("^token_embd", device),) if device.worker else ()
    layout = Layout((), (), 0, ()) if device.kind == "cpu" else Layout((device,), (), None, embeddings)

    def load(shape: LlamaShape) -> NativeModel:
        alive(device)
        # GPUs can't look embeddings of every type up.
        write_llama(path, shape, lambda name, _: _F16 if name == "token_embd" else kind)
        model = (ZeroModel if device.worker else NativeModel)(path, ModelParams(load_mode="none"), layout)
        return stack.enter_context(contextlib.closing(model))

    def run(model: NativeModel, depth: int) -> _Run:
        tokens = trial.tokens
        shape = replace(
            trial.shape, context=depth + tokens, sequences=1, outputs=1, batch_size=tokens, ubatch_size=tokens
        )
        return _Run(trial, stack.enter_context(contextlib.closing(Context(model, shape))), depth, alive)

    weights, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    wide, thin = load(trial.wide(size_bytes / weights)), load(trial.thin())
    return run(wide, 0), run(thin, 0), run(thin, trial.depth)


def _speed(trial: Trial, wide: _Figures, shallow: _Figures, deep: _Figures) -> Speed:
    """Figures that come from the difference of two times are held to what is plausible, lest jitter decide."""
    big, small, processor = wide.work, shallow.work, trial.device.is_processor
    wide = wide._replace(decode_s=max(wide.decode_s, big.read_bytes / _MOST_BYTES_PER_S))
    wide = wide._replace(prefill_s=max(wide.prefill_s, wide.decode_s))
    thin_share = small.read_bytes / big.read_bytes
    per_node = (shallow.decode_s - wide.decode_s * thin_share) / max(1, small.nodes - big.nodes * thin_share)
    per_node = _between(0, per_node, (0.15 if processor else 0.8) * wide.decode_s / big.nodes)
    per_byte = (wide.decode_s - per_node * big.nodes) / big.read_bytes
    per_mac = max(wide.prefill_s - wide.decode_s, wide.prefill_s / 4) / ((trial.tokens - 1) * big.macs)

    attended = trial.depth * small.attention_macs
    per_attention_mac = (deep.decode_s - shallow.decode_s) / attended
    per_prompt_mac = _between(
        per_mac / 2, (deep.prefill_s - shallow.prefill_s) / (trial.tokens * attended), 16 * per_mac
    )
    if processor:
        return Speed(per_node, per_byte, per_mac, max(per_attention_mac, 2 * per_prompt_mac), 0, per_prompt_mac)
    macs_per_kv_byte = trial.thin().heads / trial.thin().kv_heads / 2
    per_kv_byte = _between(per_byte, per_attention_mac * macs_per_kv_byte, 4 * per_byte)
    return Speed(per_node, per_byte, per_mac, 0, per_kv_byte, per_prompt_mac)


def _between(low: float, value: float, high: float) -> float:
    return min(max(low, value), high)
