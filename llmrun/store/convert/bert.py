"""This module maps the configuration, tokenizer and tensors of a BERT that embeds or reranks to their GGUF names."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llmrun.store.convert.bert_config import is_reranker, pooling_of, wordpiece_options
from llmrun.store.convert.hf_config import read_object, unsupported
from llmrun.store.convert.safetensors import Tensors, to_float32
from llmrun.store.gguf_header import SECOND_SEGMENT

_CLASSIFIER_NAMES = {"pooler.dense": "cls", "classifier": "cls.output"}
_FULL_PRECISION = ("position_embd", "token_types")


def prepare(writer: Any, folder: Path, config: dict[str, Any], weights: Tensors, name: str) -> Tensors:
    """Adds the model's metadata to the GGUF writer, and returns its tensors by their GGUF names."""
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType(pooling_of(folder, config, name)))
    tensors = _map_tensors(weights, config, name)
    embeddings = to_float32(tensors["token_embd.weight"])
    segments = tensors["token_types.weight"]
    # llama.cpp gives every token the first segment's embedding, but a reranker was trained with the second's on the
    # text that it scores. So the vocabulary gets a second half, whose embeddings have the difference added.
    if is_reranker(config) and len(segments) > 1:
        tensors["token_embd.weight"] = np.concatenate([embeddings, embeddings + (segments[1] - segments[0])])
        writer.add_uint32(SECOND_SEGMENT, len(embeddings))
    writer.add_token_type_count(len(segments))
    _write_tokenizer(writer, folder, len(embeddings), len(tensors["token_embd.weight"]), name)
    return tensors


def _map_tensors(weights: Tensors, config: dict[str, Any], name: str) -> Tensors:
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    tensors: Tensors = {}
    for key, tensor in weights.items():
        module, _, parameter = key.removeprefix("bert.").rpartition(".")
        is_unused_classifier = module in _CLASSIFIER_NAMES and not is_reranker(config)
        if module.startswith("cls.") or is_unused_classifier:  # These heads are left over from training.
            continue
        gguf_name = _CLASSIFIER_NAMES.get(module) or name_map.get_name(module)
        if not gguf_name:
            raise unsupported(name, f"BERT has no tensor {key}")
        suffix = "weight" if parameter in ("weight", "gamma") else "bias"  # Older norms have a gamma and a beta.
        needs_float32 = tensor.ndim == 1 or gguf_name in _FULL_PRECISION
        tensors[f"{gguf_name}.{suffix}"] = to_float32(tensor) if needs_float32 else tensor
    return tensors


def _write_tokenizer(writer: Any, folder: Path, original_size: int, padded_size: int, name: str) -> None:
    """Adds the vocabulary, with unused tokens up to `padded_size`, which counts a reranker's second half."""
    tokenizer = read_object(folder / "tokenizer.json")
    for key, value in wordpiece_options(tokenizer, name).items():
        writer.add_bool(f"tokenizer.ggml.normalizer.{key}", value)
    ids = tokenizer["model"]["vocab"]
    entries = {}
    for token, token_id in ids.items():
        # WordPiece marks the pieces that continue a word, and llama.cpp those that start one.
        text = token.removeprefix("##") if token.startswith("##") else f"▁{token}"
        entries[token_id] = (text, gguf.TokenType.NORMAL)
    for added in tokenizer.get("added_tokens", ()):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    if max(entries) >= original_size:
        raise unsupported(name, f"its tokenizer has token {max(entries)}, but its weights only {original_size} tokens")
    padded = [entries.get(token_id, (f"[PAD{token_id}]", gguf.TokenType.UNUSED)) for token_id in range(padded_size)]
    writer.add_tokenizer_model("bert")
    writer.add_token_list([text for text, _ in padded])
    writer.add_token_types([kind for _, kind in padded])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])
    writer.add_mask_token_id(ids["[MASK]"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(False)
