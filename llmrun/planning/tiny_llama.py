"""Computes a tiny Llama with random weights in llama.cpp and in numpy, to tell whether a device gives right results.

Its matrices are quantised, and it runs a prompt and then one token, since a backend has other kernels for each.
"""

import contextlib
from pathlib import Path
from typing import TypeAlias

import gguf
import numpy as np

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import ModelParams
from llmrun.native.context import Context
from llmrun.native.model import NativeModel
from llmrun.store.synthetic_gguf import LlamaShape, llama_settings, llama_tensors
from llmrun.types.batch import Rows, Span
from llmrun.types.devices import Device
from llmrun.types.layout import Layout

# Backends round the activations to 8 or 16 bits, which gives an error of about 0.02. A wrong kernel gives about 1.
TOLERANCE = 0.1

_SHAPE = LlamaShape(blocks=2, width=256, hidden=256, heads=4, kv_heads=2, head_size=64, vocabulary=64, context=256)
_TOKENS = list(range(40))
_NORM_EPSILON = 1e-5
_ROPE_BASE = 10000.0  # llama.cpp's default

Weights: TypeAlias = dict[str, Rows]


def write(path: Path) -> Weights:
    """Writes the model, and returns its tensors by name, as they are after quantisation."""
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_layer_norm_rms_eps(_NORM_EPSILON)
    for key, value in llama_settings(_SHAPE).items():
        writer.add_uint32(f"llama.{key}", value)
    weights = {}
    for name, shape in llama_tensors(_SHAPE).items():
        is_norm = len(shape) == 1
        values = random.normal(1 if is_norm else 0, shape[-1] ** -0.5, shape).astype(np.float32)
        kind = gguf.GGMLQuantizationType.F32 if is_norm else gguf.GGMLQuantizationType.Q8_0
        stored = gguf.quantize(values, kind)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)
        weights[name] = gguf.dequantize(stored, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def logits_on(device: Device, path: Path) -> Rows:
    """Returns llama.cpp's logits for the last two tokens, with every layer on that device."""
    layout = Layout((), (), 0, ()) if device.kind == "cpu" else Layout((device,), (), None, ())
    params = context_params_of(LoadOptions(ModelParams(), parallel=1), _SHAPE.context)
    *prompt, last = _TOKENS
    with (
        contextlib.closing(NativeModel(path, ModelParams(), layout)) as model,
        contextlib.closing(Context(model, params)) as context,
    ):
        spans = (Span(0, 0, prompt, outputs=1), Span(0, len(prompt), [last], outputs=1))
        return np.concatenate([context.decode([span]).logits for span in spans])


def logits_in_numpy(weights: Weights) -> Rows:
    """Returns the right logits for the last two tokens."""
    state = weights["token_embd"][_TOKENS]
    for index in range(_SHAPE.blocks):
        prefix = f"blk.{index}."
        block = {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}
        state = state + _attention(block, _norm(state) * block["attn_norm"])
        state = state + _feed_forward(block, _norm(state) * block["ffn_norm"])
    return (_norm(state[-2:]) * weights["output_norm"]) @ weights["token_embd"].T


def relative_error(found: Rows, expected: Rows) -> float:
    """Returns the largest distance of a row from the expected one, as a share of that one's length."""
    return float(np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))


def _norm(rows: Rows) -> Rows:
    return np.asarray(rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + _NORM_EPSILON))


def _attention(block: Weights, rows: Rows) -> Rows:
    def heads_of(name: str) -> Rows:
        """Returns the projection by head, token and dimension. Each KV head is repeated for its queries."""
        heads = (rows @ block[name].T).reshape(len(rows), -1, _SHAPE.head_size).swapaxes(0, 1)
        return np.repeat(heads, _SHAPE.heads // len(heads), axis=0)

    scores = _rope(heads_of("attn_q")) @ _rope(heads_of("attn_k")).swapaxes(1, 2) / _SHAPE.head_size**0.5
    shares = np.tril(np.exp(scores))
    shares /= shares.sum(axis=2, keepdims=True)
    mixed = (shares @ heads_of("attn_v")).swapaxes(0, 1).reshape(len(rows), -1)
    return np.asarray(mixed @ block["attn_output"].T)


def _rope(heads: Rows) -> Rows:
    """Rotates each pair of neighbouring dimensions, as one complex number, by its token's position."""
    frequencies = _ROPE_BASE ** (-np.arange(0, _SHAPE.head_size, 2) / _SHAPE.head_size)
    rotations = np.exp(1j * np.outer(np.arange(heads.shape[1]), frequencies))
    pairs = (heads[..., 0::2] + 1j * heads[..., 1::2]) * rotations
    return np.stack([pairs.real, pairs.imag], axis=-1).reshape(heads.shape)


def _feed_forward(block: Weights, rows: Rows) -> Rows:
    gate = rows @ block["ffn_gate"].T
    return np.asarray((gate / (1 + np.exp(-gate)) * (rows @ block["ffn_up"].T)) @ block["ffn_down"].T)
