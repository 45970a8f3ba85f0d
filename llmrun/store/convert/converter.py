"""The child process that turns the safetensors of a Llama or a BERT into a quantised GGUF, without torch."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llmrun.errors import ModelError
from llmrun.native.quantise import quantise
from llmrun.store.convert.bert import describe_bert
from llmrun.store.convert.hf_config import read_config, read_object, unsupported, weight_files, with_sizes
from llmrun.store.convert.safetensors import read_tensors, to_float32
from llmrun.store.convert.tokenizer import write_tokenizer
from llmrun.system.child_process import answer

_WRITING_SHARE = 0.15  # of the progress bar


def convert(job: tuple[Path, str, str, Path, Path], on_progress: Callable[[float], None]) -> None:
    folder, name, quant, unquantised, target = job
    try:
        write_gguf(folder, name, unquantised, lambda done: on_progress(done * _WRITING_SHARE))
    except (KeyError, TypeError, ValueError) as error:
        raise unsupported(name, f"its configuration is incomplete or doesn't match its weights ({error!r})") from None
    except OSError as error:
        raise ModelError(f"Converting {name} failed: {error}. Check the free space in {target.parent}.") from None
    quantise(unquantised, target, quant, lambda done: on_progress(_WRITING_SHARE + done * (1 - _WRITING_SHARE)))


def write_gguf(folder: Path, name: str, path: Path, on_progress: Callable[[float], None]) -> None:
    """With the weights exactly as they are, one tensor in memory at a time."""
    config = read_config(folder, name)
    files = weight_files(folder, [each.name for each in folder.iterdir()], name)
    weights = {key: tensor for file in files for key, tensor in read_tensors(folder / file).items()}
    is_bert = config.get("is_bert")
    writer = gguf.GGUFWriter(path, "bert" if is_bert else "llama")
    writer.add_name(Path(name).name)
    config = config if is_bert else with_sizes(config)
    tensors = (describe_bert if is_bert else _describe_llama)(writer, folder, config, weights, name)
    for key, tensor in tensors.items():
        raw_type = gguf.GGMLQuantizationType.BF16 if tensor.dtype == np.uint16 else None
        writer.add_tensor_info(key, tensor.shape, tensor.dtype, tensor.nbytes, raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for index, (key, tensor) in enumerate(tensors.items()):
        rotated = not is_bert and re.search(r"\.attn_[qk]\.", key)
        writer.write_tensor_data(_interleave(tensor, config["head_dim"]) if rotated else tensor)
        on_progress(index / len(tensors))
    writer.close()


def _describe_llama(
    writer: Any, folder: Path, config: dict[str, Any], weights: dict[str, NDArray[Any]], name: str
) -> dict[str, NDArray[Any]]:
    generation = read_object(folder / "generation_config.json", required=False)
    config["eos_token_id"] = generation.get("eos_token_id", config.get("eos_token_id"))
    _write_shape(writer, config)
    write_tokenizer(writer, folder, config, name)
    for key, add in (("temperature", writer.add_sampling_temp), ("top_p", writer.add_sampling_top_p)):
        if generation.get(key) is not None:
            add(float(generation[key]))
    return dict(_tensors(weights, config, name))


def _write_shape(writer: Any, config: dict[str, Any]) -> None:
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


def _tensors(weights: dict[str, NDArray[Any]], config: dict[str, Any], name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, tensor in weights.items():
        if key.endswith("rotary_emb.inv_freq") or (key == "lm_head.weight" and config.get("tie_word_embeddings")):
            continue
        if not (mapped := names.get_name(key, try_suffixes=(".weight", ".bias"))):
            raise unsupported(name, f"Llama has no tensor {key}")
        yield mapped, to_float32(tensor) if tensor.ndim == 1 else tensor
    if config["rope"]["rope_type"] == "llama3":
        yield "rope_freqs.weight", _llama3_divisors(config["rope"], config["head_dim"])


def _interleave(tensor: NDArray[Any], head_size: int) -> NDArray[Any]:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    return tensor.reshape(-1, 2, head_size // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


def _llama3_divisors(rope: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    """Slow rotations are stretched by the factor, fast ones are left, and those between are blended."""
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    fast = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (fast + (1 - fast) / rope["factor"]), np.float32)


if __name__ == "__main__":
    answer(convert)
