"""This module writes the vision encoder of a SmolVLM or an Idefics3 as a projector. Its text model is a Llama."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from llmrun.store.convert.hf_config import PREPROCESSOR, read_object, unsupported
from llmrun.store.convert.safetensors import Tensors, to_float32

_TEXT = "model.text_model."
_NAMES = {
    r"model\.connector\.modality_projection\.proj": "mm.model.fc",
    r"model\.vision_model\.embeddings\.patch_embedding": "v.patch_embd",
    r"model\.vision_model\.embeddings\.position_embedding": "v.position_embd",
    r"model\.vision_model\.post_layernorm": "v.post_ln",
    r"model\.vision_model\.encoder\.layers\.(\d+)\.layer_norm([12])": r"v.blk.\1.ln\2",
    r"model\.vision_model\.encoder\.layers\.(\d+)\.self_attn\.(q|k|v|out)_proj": r"v.blk.\1.attn_\2",
    r"model\.vision_model\.encoder\.layers\.(\d+)\.mlp\.fc1": r"v.blk.\1.ffn_up",
    r"model\.vision_model\.encoder\.layers\.(\d+)\.mlp\.fc2": r"v.blk.\1.ffn_down",
}
# transformers leaves out of a config.json what has its default.
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


def split_weights(weights: Tensors) -> tuple[Tensors, Tensors]:
    """Returns the text model's tensors under a Llama's names, and then the encoder's."""
    vision = {key: tensor for key, tensor in weights.items() if not key.startswith((_TEXT, "lm_head."))}
    text = {key.replace(_TEXT, "model."): tensor for key, tensor in weights.items() if key not in vision}
    return text, vision


def prepare(writer: Any, folder: Path, config: dict[str, Any], weights: Tensors, name: str) -> Tensors:
    """Adds the projector's metadata to the GGUF writer, and returns its tensors by their GGUF names."""
    vision = _DEFAULTS | config["vision_config"]
    if vision["hidden_act"] != _DEFAULTS["hidden_act"]:
        raise unsupported(name, f"its vision encoder's activation is {vision['hidden_act']}")
    preprocessor = read_object(folder / PREPROCESSOR)
    writer.add_type("mmproj")
    writer.add_string("clip.projector_type", "idefics3")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    numbers = {
        "image_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision["num_hidden_layers"],
        "attention.head_count": vision["num_attention_heads"],
        "projection_dim": config["hidden_size"],
        "projector.scale_factor": config["scale_factor"],
        "preproc_image_size": preprocessor["size"]["longest_edge"],
    }
    for key, value in numbers.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", vision["layer_norm_eps"])
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [float(each) for each in preprocessor[key]])

    tensors = {}
    for key, tensor in weights.items():
        is_matrix = tensor.ndim == 2 and "embeddings" not in key  # ggml adds and convolves the others, in F32
        tensors[_gguf_name(key, name)] = to_float32(tensor).astype(np.float16 if is_matrix else np.float32)
    return tensors


def _gguf_name(key: str, name: str) -> str:
    module, _, parameter = key.rpartition(".")
    for pattern, replacement in _NAMES.items():
        if match := re.fullmatch(pattern, module):
            return f"{match.expand(replacement)}.{parameter}"
    raise unsupported(name, f"Idefics3 has no tensor {key}")
