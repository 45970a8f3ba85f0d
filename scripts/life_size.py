"""Writes sparse GGUFs with the shapes of popular models, which can be planned for without a download.

`python scripts/life_size.py FOLDER` writes them all. They take next to no disk, have no tokenizer, and their weights
are zeros. The hyperparameters are the published ones. The tensors' types follow Q4_K_M, or for gpt-oss MXFP4.
"""

import functools
import math
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import numpy as np

from llmrun.config.load_options import load_options
from llmrun.native.devices import local_devices
from llmrun.planning.profile.sizing import survey
from llmrun.planning.search.model_sizes import Sizes
from llmrun.store.gguf_header import read_header
from llmrun.store.synthetic_gguf import LlamaShape, extend, llama_settings, llama_tensors

Tensors = dict[str, tuple[int, ...]]
"""Dimensions by name, with the length of a row last."""

_WINDOWED_RUN = 5  # Gemma's blocks with a sliding window, before each that has none
_LINEAR_RUN = 3  # Qwen3.5's blocks with a recurrent state, before each with attention


@dataclass(frozen=True)
class Model:
    """A model, as what sets it apart from a Llama of the same shape."""

    architecture: str
    shape: LlamaShape
    blocks: list[Tensors]  # a pattern that repeats; the names lack `blk.N.`
    settings: dict[str, int | list[int] | list[bool]] = field(default_factory=dict)
    shared_tensors: Tensors = field(default_factory=dict)  # outside the blocks


def _llama_block(shape: LlamaShape) -> Tensors:
    tensors = llama_tensors(replace(shape, blocks=1))
    return {name.removeprefix("blk.0."): each for name, each in tensors.items() if name.startswith("blk.")}


def _without(tensors: Tensors, *names: str) -> Tensors:
    return {name: each for name, each in tensors.items() if name not in names}


def _gemma_block(shape: LlamaShape) -> Tensors:
    head_norms: Tensors = {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
    return _llama_block(shape) | head_norms | {"post_attention_norm": (shape.width,), "post_ffw_norm": (shape.width,)}


def _gemma3(shape: LlamaShape) -> Model:
    return Model("gemma3", shape, [_gemma_block(shape)], {"attention.sliding_window": 1024})


def _gemma4(shape: LlamaShape, windowed: LlamaShape) -> Model:
    """Returns a Gemma 4, whose blocks without a window have fewer and larger KV heads, and use their keys as values."""
    is_windowed = [index % (_WINDOWED_RUN + 1) < _WINDOWED_RUN for index in range(shape.blocks)]
    return Model(
        "gemma4",
        shape,
        [*[_gemma_block(windowed)] * _WINDOWED_RUN, _without(_gemma_block(shape), "attn_v")],
        {
            "attention.sliding_window": 1024,
            "attention.sliding_window_pattern": is_windowed,
            "attention.head_count_kv": [windowed.kv_heads if each else shape.kv_heads for each in is_windowed],
            "attention.key_length_swa": windowed.head_size,
            "attention.value_length_swa": windowed.head_size,
            "rope.dimension_count_swa": windowed.head_size,
            "embedding_length_per_layer_input": 0,
        },
        {"rope_freqs": (shape.head_size // 2,)},
    )


def _qwen35(shape: LlamaShape, value_heads: int) -> Model:
    state_size = 128
    key_heads = 16
    kernel = 4
    width = shape.width
    values = value_heads * state_size
    channels = values + 2 * key_heads * state_size
    common = _without(_llama_block(shape), "ffn_norm") | {"post_attention_norm": (width,)}
    if shape.experts:
        expert = _llama_block(replace(shape, experts=0))
        common |= {f"{name}_shexp": expert[name] for name in ("ffn_gate", "ffn_up", "ffn_down")}
        common["ffn_gate_inp_shexp"] = (width,)
    attention = common | {
        "attn_q": (2 * shape.heads * shape.head_size, width),  # each query has a gate
        "attn_q_norm": (shape.head_size,),
        "attn_k_norm": (shape.head_size,),
    }
    linear = _without(common, "attn_q", "attn_k", "attn_v", "attn_output") | {
        "attn_qkv": (channels, width),
        "attn_gate": (values, width),
        "ssm_conv1d": (channels, kernel),
        "ssm_alpha": (value_heads, width),
        "ssm_beta": (value_heads, width),
        "ssm_a": (value_heads,),
        "ssm_dt.bias": (value_heads,),
        "ssm_norm": (state_size,),
        "ssm_out": (width, values),
    }
    return Model(
        "qwen35moe" if shape.experts else "qwen35",
        shape,
        [*[linear] * _LINEAR_RUN, attention],
        {
            "ssm.state_size": state_size,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": values,
            "ssm.conv_kernel": kernel,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
        },
    )


def _gpt_oss(blocks: int, experts: int) -> Model:
    shape = LlamaShape(blocks, 2880, 2880, 64, 8, 64, 201088, 131072, tied=False, experts=experts, experts_used=4)
    block = _without(_llama_block(shape), "ffn_norm")
    block |= {f"{name}.bias": each[:-1] for name, each in block.items() if len(each) > 1}
    block |= {"post_attention_norm": (shape.width,), "attn_sinks": (shape.heads,)}
    return Model("gpt-oss", shape, [block], {"attention.sliding_window": 128})


def _llama(shape: LlamaShape) -> Model:
    return Model("llama", shape, [_llama_block(shape)])


_GEMMA4_31B = LlamaShape(60, 5376, 21504, 32, 4, 512, 262144, 262144)
_QWEN35_35B = LlamaShape(40, 2048, 512, 16, 2, 256, 248320, 262144, tied=False, experts=256, experts_used=8)

MODELS = {
    "Gemma 3 12B": _gemma3(LlamaShape(48, 3840, 15360, 16, 8, 256, 262144, 131072)),
    "gpt-oss-20b": _gpt_oss(blocks=24, experts=32),
    "Gemma 3 27B": _gemma3(LlamaShape(62, 5376, 21504, 32, 16, 128, 262144, 131072)),
    "Qwen3.5 27B": _qwen35(LlamaShape(64, 5120, 17408, 24, 4, 256, 248320, 262144, tied=False), value_heads=48),
    "Gemma 4 31B": _gemma4(_GEMMA4_31B, windowed=replace(_GEMMA4_31B, kv_heads=16, head_size=256)),
    "Qwen3.5 35B-A3B": _qwen35(_QWEN35_35B, value_heads=32),
    "Llama 3.3 70B": _llama(LlamaShape(80, 8192, 28672, 64, 8, 128, 128256, 131072, tied=False)),
    "gpt-oss-120b": _gpt_oss(blocks=36, experts=128),
}


def write(name: str, folder: Path) -> Path:
    """Writes one of MODELS into the folder, and returns its path."""
    model = MODELS[name]
    path = folder / f"{name.lower().replace(' ', '-')}.gguf"
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_tokenizer_model("none")
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in _settings(model).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{model.architecture}.{key}", value)
    data_bytes = 0
    for tensor, dimensions in _tensors(model).items():
        kind = gguf.GGMLQuantizationType[_type_of(model, tensor, dimensions)]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size_bytes = math.prod(dimensions) // block_values * block_bytes
        full_name = tensor if tensor.endswith((".bias", ".ssm_a")) else f"{tensor}.weight"
        writer.add_tensor_info(full_name, dimensions, np.dtype(np.float32), size_bytes, kind)
        data_bytes += writer.ggml_pad(size_bytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    extend(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
    return path


@functools.cache
def sizes_of(name: str) -> Sizes:
    """Returns the sizes of one of MODELS with the default options, from a dry load."""
    with tempfile.TemporaryDirectory() as folder:
        return survey(read_header(write(name, Path(folder))), load_options(None, {}), local_devices()).sizes


def _settings(model: Model) -> dict[str, int | list[int] | list[bool]]:
    settings = {**llama_settings(model.shape), **model.settings}
    if model.shape.experts:
        settings["expert_feed_forward_length"] = model.shape.hidden
    return settings


def _tensors(model: Model) -> Tensors:
    tensors = llama_tensors(replace(model.shape, blocks=0)) | model.shared_tensors
    for index in range(model.shape.blocks):
        block = model.blocks[index % len(model.blocks)]
        tensors |= {f"blk.{index}.{name}": each for name, each in block.items()}
    return tensors


def _type_of(model: Model, tensor: str, dimensions: tuple[int, ...]) -> str:
    """Returns the name of a tensor's ggml type."""
    if len(dimensions) == 1 or tensor.endswith((".bias", "gate_inp", "conv1d")):
        return "F32"
    if model.architecture == "gpt-oss":
        return "MXFP4" if tensor.endswith("exps") else "Q8_0"
    if tensor == ("token_embd" if model.shape.tied else "output"):
        return "Q6_K"
    if any(part in tensor for part in ("attn_v", "attn_qkv", "ffn_down")):
        # Q4_K_M gives these more bits in the first and the last eighth of the blocks, and in every third between.
        index = int(tensor.split(".")[1])
        eighth = model.shape.blocks // 8
        if index < eighth or index >= 7 * model.shape.blocks // 8 or (index - eighth) % 3 == 2:
            return "Q6_K"
    return "Q4_K"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Give the folder to write the models into.")
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for each in MODELS:
        print(write(each, Path(sys.argv[1])))
