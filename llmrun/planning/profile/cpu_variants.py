"""Times the CPU's alternatives against each other, on models of zeros that have the real one's shapes.

The variants take turns in each round, so that a slow spell of the machine slows all alike.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from llmrun.config.context_params import ContextParams
from llmrun.config.model_params import ModelParams
from llmrun.config.units import MIB
from llmrun.native.context import Context
from llmrun.native.model import NativeModel
from llmrun.planning.search.tuning import Rates
from llmrun.store.synthetic_gguf import LlamaShape, llama_tensors, write_llama
from llmrun.types.batch import Span
from llmrun.types.layout import Layout

# Both are more than a processor's cache holds, since two variants take turns.
_WEIGHTS_BYTES = 96 * MIB
_KV_BYTES = 48 * MIB

_ROUNDS = 4
_DECODE_STEPS = 4  # in each round
_PIECE_TOKENS = 128
_DEEP_CELLS = 2048
_THIN_WIDTH = 64
_F16 = 1  # a ggml type
_ON_CPU = Layout((), (), 0, ())

_Key = TypeVar("_Key")
_Closable = TypeVar("_Closable", NativeModel, Context)


def time_weights(
    width: int, weight_type: int, repacks: Collection[bool], threads: Collection[int], base: ContextParams
) -> dict[tuple[bool, int], Rates]:
    """Returns the rates by repacking and threads. Where the CPU has no kernel to repack for, False is left out."""
    import gguf

    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(weight_type)]
    shape = LlamaShape(1, width, 3 * width, heads=width // 64, kv_heads=width // 256, head_size=64, vocabulary=32)
    shape = replace(shape, blocks=max(1, round(_WEIGHTS_BYTES * block_values / block_bytes / _weight_count(shape))))
    macs = _weight_count(shape)
    with _model_file(shape, weight_type) as path, contextlib.ExitStack() as stack:
        contexts = {}
        for repack in sorted(repacks, reverse=True):
            model = _open(stack, NativeModel(path, ModelParams(load_mode="none", repack=repack), _ON_CPU))
            for count in threads:
                params = replace(_small(base, _PIECE_TOKENS), threads=count, threads_batch=count)
                contexts[repack, count] = _open(stack, Context(model, params))
            if repack and model.log.count("model buffer size") == 1:  # repacked weights get a buffer of their own
                break
        seconds = _in_turns({key: (context, context) for key, context in contexts.items()}, start=0)
    read_bytes = macs * block_bytes / block_values
    return {key: Rates(decode / read_bytes, piece / _PIECE_TOKENS / macs) for key, (decode, piece) in seconds.items()}


def time_attention(heads: int, kv_heads: int, head_size: int, base: ContextParams) -> dict[bool, Rates]:
    """Returns the rates with flash attention and without."""
    blocks = max(1, round(_KV_BYTES / (4 * kv_heads * head_size * _DEEP_CELLS)))
    shape = LlamaShape(blocks, _THIN_WIDTH, _THIN_WIDTH, heads, kv_heads, head_size, vocabulary=32)
    macs = 2 * blocks * heads * head_size  # for each token and each cell that it attends to
    with _model_file(shape, _F16) as path, contextlib.ExitStack() as stack:
        model = _open(stack, NativeModel(path, ModelParams(load_mode="none"), _ON_CPU))

        def filled(flash_attention: str, cells: int) -> Context:
            params = replace(_small(base, cells + 2 * _PIECE_TOKENS), flash_attention=flash_attention)
            return _fill(_open(stack, Context(model, params)), cells)

        # A prompt's mean depth is half that of its reply.
        modes = {True: "on", False: "off"}
        pairs = {is_on: (filled(mode, _DEEP_CELLS), filled(mode, _DEEP_CELLS // 2)) for is_on, mode in modes.items()}
        seconds = _in_turns(pairs, start=_PIECE_TOKENS)
    decode_macs = macs * _DEEP_CELLS
    piece_macs = macs * _PIECE_TOKENS * (_DEEP_CELLS // 2 + _PIECE_TOKENS)
    return {key: Rates(decode / decode_macs, piece / piece_macs) for key, (decode, piece) in seconds.items()}


def _in_turns(contexts: Mapping[_Key, tuple[Context, Context]], start: int) -> dict[_Key, tuple[float, float]]:
    """Returns the time of one token in each pair's first context, and that of a piece of a prompt in its second.

    Noise only adds time, and so does a first step, so it takes the lower quartile.
    """
    decode_s: dict[_Key, list[float]] = {key: [] for key in contexts}
    piece_s: dict[_Key, list[float]] = {key: [] for key in contexts}
    for _ in range(_ROUNDS):
        for _ in range(_DECODE_STEPS):
            for key, (context, _) in contexts.items():
                decode_s[key].append(_step_s(context, start, 1))
        for key, (_, context) in contexts.items():
            piece_s[key].append(_step_s(context, start, _PIECE_TOKENS))
    return {key: (_lower_quartile(decode_s[key]), _lower_quartile(piece_s[key])) for key in contexts}


def _lower_quartile(values: list[float]) -> float:
    return statistics.quantiles(values, method="inclusive")[0]


def _step_s(context: Context, start: int, tokens: int) -> float:
    started = time.perf_counter()
    context.submit([Span(0, start, [0] * tokens, outputs=1)]).borrow()
    seconds = time.perf_counter() - started
    context.rewind(0, start)
    return seconds


def _fill(context: Context, cells: int) -> Context:
    """Gives sequence 0 that many cells, as copies of one piece. Computing them would take longer than the timing."""
    context.decode([Span(0, 0, [0] * _PIECE_TOKENS, outputs=0)])
    piece = context.save(0, _PIECE_TOKENS, partial=False)
    for _ in range(cells // _PIECE_TOKENS - 1):
        context.load(1, piece)
        context.fork(1, 0)  # llama.cpp adds the cells to those that the sequence has
        context.rewind(1, 0)
    return context


def _small(base: ContextParams, cells: int) -> ContextParams:
    tokens = _PIECE_TOKENS
    return replace(base, context=cells, parallel=1, sequences=2, outputs=2, batch_size=tokens, ubatch_size=tokens)


def _weight_count(shape: LlamaShape) -> int:
    matrices = (each for name, each in llama_tensors(shape).items() if name.startswith("blk.") and len(each) > 1)
    return sum(rows * columns for rows, columns in matrices)


def _open(stack: contextlib.ExitStack, thing: _Closable) -> _Closable:
    stack.callback(thing.close)
    return thing


@contextlib.contextmanager
def _model_file(shape: LlamaShape, weight_type: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="llmrun-") as folder:
        path = Path(folder, "zeros.gguf")
        write_llama(path, shape, lambda *_: weight_type)
        yield path
