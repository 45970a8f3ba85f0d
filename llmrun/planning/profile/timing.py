"""Times devices by running llama.cpp on two small models whose weights are zeros.

The wide model is too large for a processor's cache, and gives the cost of weights. The thin one has almost no weights.
It gives the cost of an operation as such, and that of attention, by its speed at two depths. The devices are timed in
alternation, so that a slow spell of a machine that they share slows all alike. A worker clears the weights in place, so
none are uploaded.
"""

import contextlib
import itertools
import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llmrun.config.model_params import ModelParams
from llmrun.native.bench import ZeroModel
from llmrun.native.context import Context
from llmrun.native.graph import Work, read_graph
from llmrun.native.model import NativeModel
from llmrun.planning.profile.trials import Trial
from llmrun.planning.search.model_sizes import CELL_PADDING, MASK_BYTES_PER_CELL
from llmrun.planning.search.step_time import SENT_BYTES_PER_NODE
from llmrun.planning.search.topology import Speed
from llmrun.store.synthetic_gguf import LlamaShape, write_llama
from llmrun.types.batch import Span
from llmrun.types.layout import Layout

# Each model at each depth runs a burst of steps in every round. A burst ends at either of its limits.
_ROUNDS = 3
_BURST_STEPS = 7
_BURST_S = 0.06

# A GPU that takes this long for a CPU's step of prefill, as an old integrated one does, would take seconds for a GPU's.
_SLOW_GPU_STEP_S = 0.04
_MOST_BYTES_PER_S = 3e12  # no device's memory is taken to be faster
_F16 = 1  # a ggml type


def time_devices(trials: Sequence[Trial]) -> list[Speed]:
    """Returns a speed for each trial, in two or three seconds each. Raises OutOfMemoryError if one doesn't fit."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llmrun-")))
        trials = [_shrunk_if_slow(trial, folder / f"probe-{index}.gguf") for index, trial in enumerate(trials)]
        runs = [_start_runs(trial, folder / f"{index}.gguf", stack) for index, trial in enumerate(trials)]
        for _ in range(_ROUNDS):
            for run in itertools.chain(*runs):
                run.time_bursts()
            for wide, _, _ in runs:
                wide.time_piece()
        # The thin model's steps are so short that a link's jitter, which only ever adds time, would swamp their median.
        return [
            speed_from(trial, wide.finish(quantile=0.5), shallow.finish(quantile=0.25), deep.finish(quantile=0.25))
            for trial, (wide, shallow, deep) in zip(trials, runs, strict=True)
        ]


class Figures(NamedTuple):
    """A model's work for one token, and the times of its steps."""

    work: Work
    decode_s: float
    prefill_s: float
    piece_tokens: int = 0  # of a step between those two, if one was timed
    piece_s: float = 0


class _Run:
    """Collects the times of one model's steps at one depth, to which it first fills the KV cache."""

    def __init__(self, trial: Trial, context: Context, depth: int) -> None:
        self._trial = trial
        self._context = context
        self._depth = depth
        self._decode_bursts: list[list[float]] = []
        self._prefill_bursts: list[list[float]] = []
        self._piece_bursts: list[list[float]] = []
        self._piece_tokens = 0
        for start in range(0, depth, trial.prefill_tokens):
            self._step_s(start, trial.prefill_tokens, logits=False)

    def time_bursts(self) -> None:
        """Times a burst of decoding, and one of prefill."""
        # Each begins with a new batch shape, so it reuses no graph that another context on the worker has replaced.
        self._decode_bursts.append(self._burst(tokens=1))
        self._prefill_bursts.append(self._burst(self._trial.prefill_tokens))

    def has_quick_prefill(self, limit_s: float) -> bool:
        """True if a step of prefill can be that quick. The first may compile kernels, or wake the device."""
        return any(self._step_s(self._depth, self._trial.prefill_tokens) < limit_s for _ in range(_ROUNDS))

    def time_piece(self) -> None:
        """Times a burst of steps whose arithmetic takes about as long as reading the weights. It follows `time_bursts`.

        That size shows best whether a device does the two at once.
        """
        if not self._piece_tokens:
            tokens = self._trial.prefill_tokens
            decode_s = min(self._decode_bursts[0])
            prefill_s = min(self._prefill_bursts[0])
            even_tokens = tokens * decode_s / prefill_s if prefill_s > 0 else tokens
            # A CPU's kernels are fastest on whole groups of four tokens.
            self._piece_tokens = 4 * math.ceil(_clamp(even_tokens, 4, tokens / 2) / 4)
        self._piece_bursts.append(self._burst(self._piece_tokens))

    def finish(self, quantile: float) -> Figures:
        """Returns this quantile of the times. No step may follow, since reading the graph disturbs the context."""
        parts = read_graph(self._context.pointer, self._context.cells).work.values()
        work = Work(**{name: sum(vars(part)[name] for part in parts) for name in vars(Work())})
        graph_bytes = (work.nodes + work.views) * SENT_BYTES_PER_NODE if self._trial.device.worker else 0
        send_graph_s = graph_bytes / self._trial.link.up_bytes_per_s

        def step_s(bursts: list[list[float]]) -> float:
            # A burst's first step sends its graph too, so it counts only where there is no other.
            times = [seconds for burst in bursts for seconds in burst[1:]]
            if not times:
                times = [max(burst[0] / 2, burst[0] - send_graph_s) for burst in bursts]
            return sorted(times)[int(len(times) * quantile)]

        piece_s = step_s(self._piece_bursts) if self._piece_bursts else 0
        return Figures(work, step_s(self._decode_bursts), step_s(self._prefill_bursts), self._piece_tokens, piece_s)

    def _burst(self, tokens: int) -> list[float]:
        times = [self._step_s(self._depth, tokens)]
        # Sending the graph may take far longer than a step of decoding, which always gets a second one.
        spent_s = 0 if tokens == 1 else times[0]
        while len(times) < _BURST_STEPS and spent_s < _BURST_S:
            times.append(self._step_s(self._depth, tokens))
            spent_s += times[-1]
        return times

    def _step_s(self, start: int, tokens: int, logits: bool = True) -> float:
        """Runs one step, and returns its time on the device, without the link's."""
        self._context.rewind(0, start)
        started = time.perf_counter()
        self._context.decode([Span(0, start, [0] * tokens, logits)])
        seconds = time.perf_counter() - started
        cells = math.ceil((start + tokens) / CELL_PADDING) * CELL_PADDING
        link = self._trial.link
        return seconds - link.round_trip_s - MASK_BYTES_PER_CELL * tokens * cells / link.up_bytes_per_s


def _shrunk_if_slow(trial: Trial, path: Path) -> Trial:
    """Returns a GPU's trial at smaller sizes if it would take minutes, and otherwise as it is."""
    if trial.device.is_processor:
        return trial
    small = trial.for_slow_gpu()
    with contextlib.ExitStack() as stack:
        run = _start_run(small, _load(small, small.wide_model(), path, stack), 0, stack)
        return trial if run.has_quick_prefill(_SLOW_GPU_STEP_S) else small


def _start_runs(trial: Trial, path: Path, stack: contextlib.ExitStack) -> tuple[_Run, _Run, _Run]:
    """Returns the runs of the wide model, and of the thin one at both depths. The stack closes what they hold."""
    wide = _load(trial, trial.wide_model(), path, stack)
    thin = _load(trial, trial.thin_model(), path, stack)
    return (
        _start_run(trial, wide, 0, stack),
        _start_run(trial, thin, 0, stack),
        _start_run(trial, thin, trial.depth, stack),
    )


def _load(trial: Trial, shape: LlamaShape, path: Path, stack: contextlib.ExitStack) -> NativeModel:
    device = trial.device
    # With the embeddings on a worker too, a step sends it little more than token ids.
    overrides = (("^token_embd", device),) if device.worker else ()
    layout = Layout((), (), 0, ()) if device.kind == "cpu" else Layout((device,), (), None, overrides)
    # GPUs can't look up embeddings of every type.
    write_llama(path, shape, lambda name, _: _F16 if name == "token_embd" else trial.weight_type)
    model_class = ZeroModel if device.worker else NativeModel
    return stack.enter_context(contextlib.closing(model_class(path, ModelParams(load_mode="none"), layout)))


def _start_run(trial: Trial, model: NativeModel, depth: int, stack: contextlib.ExitStack) -> _Run:
    tokens = trial.prefill_tokens
    params = replace(
        trial.benchmark.context_params,
        context=depth + tokens,
        sequences=1,
        outputs=1,
        batch_size=tokens,
        ubatch_size=tokens,
        moe_cache_bytes=0,
    )
    return _Run(trial, stack.enter_context(contextlib.closing(Context(model, params))), depth)


def speed_from(trial: Trial, wide: Figures, shallow: Figures, deep: Figures) -> Speed:
    """Solves for the cost of each kind of work.

    A figure that comes from the difference of two times is clamped to what is plausible, so that jitter can't decide.
    """
    is_cpu = trial.device.is_processor
    thin_work = shallow.work
    decode_s = max(wide.decode_s, wide.work.read_bytes / _MOST_BYTES_PER_S)
    prefill_s = max(wide.prefill_s, decode_s)

    # A step of decoding takes nodes * per_node + read_bytes * per_byte, in each of the two models.
    thin_share = thin_work.read_bytes / wide.work.read_bytes
    per_node = (shallow.decode_s - decode_s * thin_share) / max(1, thin_work.nodes - wide.work.nodes * thin_share)
    most_overhead_share = 0.15 if is_cpu else 0.8  # a GPU may spend most of a step on launching kernels
    per_node = _clamp(per_node, 0, most_overhead_share * decode_s / wide.work.nodes)
    per_byte = (decode_s - per_node * wide.work.nodes) / wide.work.read_bytes

    # The slope from a piece to a step of prefill gives all the arithmetic. What the step doesn't show of it was done
    # while the weights were read.
    further_tokens = trial.prefill_tokens - 1
    shown_s = max(prefill_s - decode_s, prefill_s / 4)
    token_s = (prefill_s - max(wide.piece_s, decode_s)) / (trial.prefill_tokens - wide.piece_tokens)
    read_s = per_byte * wide.work.read_bytes
    hidden_s = _clamp(further_tokens * token_s - shown_s, 0, read_s)
    per_mac = (shown_s + hidden_s) / (further_tokens * wide.work.macs)

    attention_macs = trial.depth * thin_work.attention_macs
    per_attention_mac = (deep.decode_s - shallow.decode_s) / attention_macs
    per_prompt_mac = (deep.prefill_s - shallow.prefill_s) / (trial.prefill_tokens * attention_macs)
    per_prompt_mac = _clamp(per_prompt_mac, per_mac / 2, 16 * per_mac)
    if is_cpu:
        per_attention_mac = max(per_attention_mac, 2 * per_prompt_mac)
        per_kv_byte = 0.0
    else:
        thin = trial.thin_model()
        macs_per_kv_byte = thin.heads / thin.kv_heads / 2  # each f16 serves every head of its group
        per_kv_byte = _clamp(per_attention_mac * macs_per_kv_byte, per_byte, 4 * per_byte)
        per_attention_mac = 0
    return Speed(per_node, per_byte, per_mac, per_attention_mac, per_kv_byte, per_prompt_mac, hidden_s / read_s)


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(low, value), high)
