"""This module maps the configuration and tensors of a Llama or a Mistral to their GGUF names."""

import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llmrun.store.convert.hf_config import read_object, unsupported
from llmrun.store.convert.safetensors import Tensors, to_float32
from llmrun.store.convert.tokenizer import write_tokenizer


def prepare(writer: Any, folder: Path, config: dict[str, Any], weights: Tensors, name: str) -> Tensors:
    """Adds the model's metadata to the GGUF writer, and returns its tensors by their GGUF names.

    Each must still pass through `permute_for_rope`, which makes a copy, and so is left until the tensor is written.
    """
    generation = read_object(folder / "generation_config.json", required=False)
    config["eos_token_id"] = generation.get("eos_token_id", config.get("eos_token_id"))
    _write_hyperparameters(writer, config)
    write_tokenizer(writer, folder, config, name)
    if generation.get("temperature") is not None:
        writer.add_sampling_temp(float(generation["temperature"]))
    if generation.get("top_p") is not None:
        writer.add_sampling_top_p(float(generation["top_p"]))
    return _map_tensors(weights, config, name)


def permute_for_rope(key: str, tensor: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Returns a Q or K tensor with its rows in llama.cpp's order, and any other tensor as it is.

    In transformers, RoPE rotates row i of a head with row i + head_size / 2. In llama.cpp it rotates neighbours.
    """
    if not re.search(r"\.attn_[qk]\.", key):
        return tensor
    return tensor.reshape(-1, 2, head_size // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


def _write_hyperparameters(writer: Any, config: dict[str, Any]) -> None:
    writer.add_context_length(config["context_length"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(float(config["rope"]["rope_theta"]))
    if config["rope"]["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(config["rope"]["factor"]))


def _map_tensors(weights: Tensors, config: dict[str, Any], name: str) -> Tensors:
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors: Tensors = {}
    for key, tensor in weights.items():
        if key.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these.
            continue
        if key == "lm_head.weight" and config.get("tie_word_embeddings"):  # It is a copy of the embeddings.
            continue
        gguf_name = name_map.get_name(key, try_suffixes=(".weight", ".bias"))
        if not gguf_name:
            raise unsupported(name, f"Llama has no tensor {key}")
        tensors[gguf_name] = to_float32(tensor) if tensor.ndim == 1 else tensor  # ggml wants norms and biases as F32.
    if config["rope"]["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_rope_factors(config["rope"], config["head_dim"])
    return tensors


def _llama3_rope_factors(rope: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    """Returns what each RoPE frequency is divided by: the factor for low ones, 1 for high ones, and a blend between."""
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)
    rotations = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)  # over the original context
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    unscaled_share = np.clip((rotations - low) / (high - low), 0, 1)
    return np.asarray(1 / (unscaled_share + (1 - unscaled_share) / rope["factor"]), np.float32)
