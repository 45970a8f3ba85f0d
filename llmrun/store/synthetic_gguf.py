"""This module writes GGUFs whose weights are a hole in a sparse file.

A dry run reads only the header. A device is timed with the weights too, which read as zeros.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llmrun.errors import ModelError


@dataclass(frozen=True)
class LlamaShape:
    """The hyperparameters that decide the sizes of a Llama's tensors and KV cache."""

    blocks: int
    width: int  # n_embd
    hidden: int  # n_ff
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int = 32768
    tied: bool = True  # whether the token embeddings serve as the output layer too
    experts: int = 0
    experts_used: int = 0


def extend(path: Path, size_bytes: int) -> None:
    """Lengthens a file to that size with a hole, which takes no room on the disk."""
    if sys.platform == "win32":
        with contextlib.suppress(OSError):
            subprocess.run(["fsutil", "sparse", "setflag", str(path)], capture_output=True, check=False)
    try:
        with path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) < size_bytes:
                file.seek(size_bytes - 1)  # truncate() would write zeros on Windows.
                file.write(b"\0")
    except OSError as error:
        raise ModelError(f"A sparse file can't be made in {path.parent}: {error.strerror}. Set TMPDIR.") from None


def write_llama(path: Path, shape: LlamaShape, type_of: Callable[[str, int], int]) -> None:
    """Writes a Llama with no tokenizer. `type_of` gives a matrix's ggml type from its name and its row length."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    for key, value in llama_settings(shape).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    data_bytes = 0
    for name, dimensions in llama_tensors(shape).items():
        if len(dimensions) == 1 or "gate_inp" in name:  # Norms and the experts' router are never quantised.
            kind = gguf.GGMLQuantizationType.F32
        else:
            kind = gguf.GGMLQuantizationType(type_of(name, dimensions[-1]))
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size_bytes = int(np.prod(dimensions)) // block_values * block_bytes
        writer.add_tensor_info(f"{name}.weight", dimensions, np.dtype(np.float32), size_bytes, kind)
        data_bytes += writer.ggml_pad(size_bytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    extend(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)


def llama_settings(shape: LlamaShape) -> dict[str, int]:
    """Returns the header's hyperparameters, by their keys after the architecture's name."""
    return {
        "vocab_size": shape.vocabulary,
        "context_length": shape.context,
        "block_count": shape.blocks,
        "embedding_length": shape.width,
        "feed_forward_length": shape.hidden,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "expert_count": shape.experts,
        "expert_used_count": shape.experts_used,
    }


def llama_tensors(shape: LlamaShape) -> dict[str, tuple[int, ...]]:
    """Returns each tensor's dimensions by name, with the length of a row last."""
    width = shape.width
    queries = shape.heads * shape.head_size
    keys = shape.kv_heads * shape.head_size
    block: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
    }
    feed_forward = {"gate": (shape.hidden, width), "up": (shape.hidden, width), "down": (width, shape.hidden)}
    if shape.experts:
        block["ffn_gate_inp"] = (shape.experts, width)
        block |= {f"ffn_{name}_exps": (shape.experts, *each) for name, each in feed_forward.items()}
    else:
        block |= {f"ffn_{name}": each for name, each in feed_forward.items()}
    tensors: dict[str, tuple[int, ...]] = {"token_embd": (shape.vocabulary, width), "output_norm": (width,)}
    if not shape.tied:
        tensors["output"] = (shape.vocabulary, width)
    return tensors | {f"blk.{index}.{name}": each for index in range(shape.blocks) for name, each in block.items()}
