"""Writes a random Qwen3.5 whose MTP head guesses about as well as a trained one, since none of those is at hand.

The next token follows from the last one's embedding, and the blocks disturb that a little. The head knows the embedding
but not the disturbance. The text is nonsense in SmolLM2's tokens, in which n-gram lookup finds nothing.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from llmrun.store.fetch import fetch_model
from llmrun.store.gguf_header import read_header, read_tokens
from llmrun.system.machine import default_threads
from llmrun.system.paths import cache_folder

Tensors = dict[str, NDArray[np.float32]]


class Shape(NamedTuple):
    width: int
    hidden: int
    head_size: int
    kv_heads: int
    state: int
    state_heads: int


# A step of its head, with the output layer, reads 14% as many weights as one of the model, as in Qwen3.5 9B.
SMALL = Shape(width=256, hidden=4096, head_size=64, kv_heads=1, state=32, state_heads=4)
# Qwen3.5 9B itself, but for the vocabulary.
LIFE_SIZE = Shape(width=4096, hidden=12288, head_size=256, kv_heads=4, state=128, state_heads=32)

_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_BLOCKS = 32
_INTERVAL = 4  # between blocks with attention
_LOGIT_SPREAD = 8.0  # at which the likeliest token has a probability of about 0.6
_DISTURBANCE = 0.022  # by each block, as a share of the embedding


def head_model(shape: Shape) -> Path:
    """Returns the model's file, which it writes once."""
    path = cache_folder() / "benchmarks" / "head-v1" / f"random-qwen35-{shape.width}-Q8_0.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path.with_suffix(".unfinished"), shape, fetch_model("smollm2:135m"))
        path.with_suffix(".unfinished").replace(path)
    return path


def _write(path: Path, shape: Shape, tokenizer: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen35")
    for key, field in gguf.GGUFReader(tokenizer).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0], *field.types[1:2])
    settings = {
        "context_length": 8192,
        "block_count": _BLOCKS + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": _INTERVAL,
        "embedding_length": shape.width,
        "feed_forward_length": shape.hidden,
        "attention.head_count": shape.width // shape.head_size,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "rope.dimension_count": 16,
        "ssm.conv_kernel": 4,
        "ssm.state_size": shape.state,
        "ssm.inner_size": shape.state_heads * shape.state,
        "ssm.time_step_rank": shape.state_heads,
        "ssm.group_count": shape.state_heads // 2,
    }
    for key, value in settings.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_array("qwen35.rope.dimension_sections", [3, 3, 2, 0])
    writer.add_layer_norm_rms_eps(1e-6)
    with ThreadPoolExecutor(default_threads()) as threads:
        for tensors in threads.map(functools.partial(_stored_part, shape, tokenizer), [None, *range(_BLOCKS + 1)]):
            for name, values in tensors.items():
                writer.add_tensor(name, values, raw_dtype=_Q8_0 if values.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _stored_part(shape: Shape, tokenizer: Path, index: int | None) -> dict[str, NDArray[Any]]:
    """Returns a block's tensors, or for None the others, with their full names and with the matrices quantised."""
    prefix = "" if index is None else f"blk.{index}."
    stored = {}
    for name, values in _part(shape, tokenizer, index).items():
        suffix = "" if name.endswith((".bias", "ssm_a")) else ".weight"
        is_matrix = values.ndim == 2 and name != "ssm_conv1d"
        stored[prefix + name + suffix] = gguf.quantize(values, _Q8_0) if is_matrix else values
    return stored


def _part(shape: Shape, tokenizer: Path, index: int | None) -> Tensors:
    rng = np.random.default_rng(0 if index is None else 1 + index)
    values = shape.state_heads * shape.state

    def matrix(rows: int, columns: int, scale: float = 1) -> NDArray[np.float32]:
        return rng.standard_normal((rows, columns), np.float32) * np.float32(scale / columns**0.5)

    def ones(size: int) -> NDArray[np.float32]:
        return np.ones(size, np.float32)

    def block(has_attention: bool) -> Tensors:
        common = {"attn_norm": ones(shape.width), "post_attention_norm": ones(shape.width)}
        common |= {"ffn_gate": matrix(shape.hidden, shape.width), "ffn_up": matrix(shape.hidden, shape.width)}
        common["ffn_down"] = matrix(shape.width, shape.hidden, _DISTURBANCE)
        if has_attention:
            return common | {
                "attn_q": matrix(2 * shape.width, shape.width),
                "attn_k": matrix(shape.kv_heads * shape.head_size, shape.width),
                "attn_v": matrix(shape.kv_heads * shape.head_size, shape.width),
                "attn_output": matrix(shape.width, shape.width, _DISTURBANCE),
                "attn_q_norm": ones(shape.head_size),
                "attn_k_norm": ones(shape.head_size),
            }
        return common | {
            "attn_qkv": matrix(2 * values, shape.width),
            "attn_gate": matrix(values, shape.width),
            "ssm_conv1d": matrix(2 * values, 4),
            "ssm_alpha": matrix(shape.state_heads, shape.width),
            "ssm_beta": matrix(shape.state_heads, shape.width),
            "ssm_dt.bias": 0 * ones(shape.state_heads),
            "ssm_a": -ones(shape.state_heads),
            "ssm_norm": ones(shape.state),
            "ssm_out": matrix(shape.width, values, _DISTURBANCE),
        }

    if index is None:
        words = [token.lstrip("Ġ") for token in read_tokens(read_header(tokenizer))]
        output = matrix(len(words), shape.width, _LOGIT_SPREAD)
        output[[not (word.isascii() and word.isalpha()) for word in words]] = 0
        embeddings = matrix(len(words), shape.width, shape.width**0.5)
        return {"token_embd": embeddings, "output_norm": ones(shape.width), "output": output}
    if index < _BLOCKS:
        return block(has_attention=(index + 1) % _INTERVAL == 0)
    joining = np.hstack([np.eye(shape.width, dtype=np.float32), matrix(shape.width, shape.width, _DISTURBANCE)])
    norms = {"nextn.enorm": ones(shape.width), "nextn.hnorm": ones(shape.width)}
    return block(has_attention=True) | norms | {"nextn.eh_proj": joining}
