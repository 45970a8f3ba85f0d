"""Writes tiny random models with projectors, one for each way in which llama.cpp reads an image's rows."""

import random

import gguf
import numpy as np
import pytest
from benchmarks.pictures import draw

from tests.support import tiny, tiny_heads

# Qwen3.5 is a hybrid with M-RoPE. Gemma's images are non-causal: Gemma 3's of one size, and Gemma 4's of any.
KINDS = ("qwen35", "gemma3", "gemma4")
GEMMA3_TOKENS = 64  # of an image, which is four times the tiny model's sliding window
# With these, batches of any shape give the same logits to three digits.
EXACT = {"flash_attention": "off", "cache_type_k": "f32", "cache_type_v": "f32", "context": 2048}
SETTINGS = {"max_tokens": 16, "ignore_eos": True, "temperature": 0, "top_logprobs": 3}

_WIDTH = 32
_PATCH = 4


def write(kind, folder):
    """Returns the model's path. Its projector lies beside it, and Qwen3.5 and Gemma 4 have their draft heads."""
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "gemma3":
        path = tiny.write("sliding", folder / "tiny-F32.gguf")
    else:
        path = tiny_heads.write("mtp" if kind == "qwen35" else "assistant", folder)
    write_projector(kind, projector_path(path), tiny.WIDTH if kind == "gemma3" else tiny_heads.WIDTH)
    return path


def projector_path(model):
    return model.with_name("mmproj-F32.gguf")


def picture(seed, size=(72, 40)):
    return draw(random.Random(seed), size)


def assert_equal_replies(reply, reference, tolerance=0.005):
    assert reply.tokens == reference.tokens and reply.usage.prompt_tokens == reference.usage.prompt_tokens
    assert logprobs(reply) == pytest.approx(logprobs(reference), abs=tolerance)


def logprobs(reply):
    assert reply.logprobs
    return [each.logprob for drawn in reply.logprobs for each in drawn.top]


def write_projector(kind, path, model_width, seed=0, is_large=False):
    """A large one of Gemma 3's kind has few weights, and needs a buffer of 1 GiB."""
    kind_name, settings, shapes = {"qwen35": _qwen, "gemma3": _gemma3, "gemma4": _gemma4}[kind](model_width)
    if is_large:
        settings = {"projector.scale_factor": 16, "image_size": 128 * _PATCH, "feed_forward_length": 2**14}
        shapes |= _layer("v.blk.0.ffn_up", 2**14, _WIDTH) | _layer("v.blk.0.ffn_down", _WIDTH, 2**14)
        shapes["v.position_embd.weight"] = (128**2, _WIDTH)
    usual = {
        "embedding_length": _WIDTH,
        "feed_forward_length": 2 * _WIDTH,
        "block_count": 1,
        "attention.head_count": 1,
        "patch_size": _PATCH,
        "image_size": 16 * _PATCH,
        "projection_dim": model_width,
    }
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", kind_name)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    for key, value in (usual | settings).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        values = rng.normal(size=shape) / shape[-1] ** 0.5
        is_scale = name.endswith("weight") and len(shape) == 1
        writer.add_tensor(name, (values + is_scale).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _encoder(**attention):
    shapes = _layer("v.patch_embd", _WIDTH, 3, _PATCH, _PATCH) | {"v.position_embd.weight": (256, _WIDTH)}
    for name, rows in {**attention, "attn_out": _WIDTH, "ffn_up": 2 * _WIDTH}.items():
        shapes |= _layer(f"v.blk.0.{name}", rows, _WIDTH)
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"):
        shapes |= _layer(name, _WIDTH)
    return shapes | _layer("v.blk.0.ffn_down", _WIDTH, 2 * _WIDTH)


def _qwen(model_width):
    shapes = _encoder(attn_qkv=3 * _WIDTH) | {"v.patch_embd.weight.1": (_WIDTH, 3, _PATCH, _PATCH)}
    return "qwen3vl_merger", {}, shapes | _layer("mm.0", _WIDTH, 4 * _WIDTH) | _layer("mm.2", model_width, _WIDTH)


def _gemma3(model_width):
    shapes = _encoder(attn_q=_WIDTH, attn_k=_WIDTH, attn_v=_WIDTH)
    shapes |= {"mm.input_projection.weight": (_WIDTH, model_width), "mm.soft_emb_norm.weight": (_WIDTH,)}
    return "gemma3", {"projector.scale_factor": 2}, shapes


def _gemma4(model_width):
    pixels = 3 * (3 * _PATCH) ** 2
    shapes = _layer("v.patch_embd", _WIDTH, pixels) | {"v.position_embd.weight": (2, 1120, _WIDTH)}
    shapes |= _layer("v.patch_norm.1", pixels) | _layer("v.patch_norm.2", _WIDTH) | _layer("v.patch_norm.3", _WIDTH)
    return "gemma4uv", {"block_count": 0}, shapes | {"mm.input_projection.weight": (model_width, _WIDTH)}
