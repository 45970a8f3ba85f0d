"""The GGUF metadata and tensors of a BERT that embeds or reranks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llmrun.store.convert.bert_config import is_reranker, pooling_of, wordpiece_options
from llmrun.store.convert.hf_config import read_object, unsupported
from llmrun.store.convert.safetensors import to_float32
from llmrun.store.gguf_header import SECOND_SEGMENT

_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_FULL_PRECISION = ("position_embd", "token_types")


def describe_bert(
    writer: Any, folder: Path, config: dict[str, Any], weights: dict[str, NDArray[Any]], name: str
) -> dict[str, NDArray[Any]]:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType(pooling_of(folder, config, name)))
    tensors = dict(_tensors(weights, config, name))
    words, types = to_float32(tensors["token_embd.weight"]), tensors["token_types.weight"]
    # llama.cpp gives every token the first segment's embedding, where a reranker was trained with the second's on the
    # text. So the vocabulary gets a second half, whose embeddings have the difference added.
    if has_halves := is_reranker(config) and len(types) > 1:
        tensors["token_embd.weight"] = np.concatenate([words, words + (types[1] - types[0])])
        writer.add_uint32(SECOND_SEGMENT, len(words))
    writer.add_token_type_count(len(types))
    _write_tokenizer(writer, folder, len(words), len(words) * (1 + has_halves), name)
    return tensors


def _tensors(weights: dict[str, NDArray[Any]], config: dict[str, Any], name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for key, tensor in weights.items():
        part, _, kind = key.removeprefix("bert.").rpartition(".")
        if part.startswith("cls.") or (part in _HEAD and not is_reranker(config)):  # from its training
            continue
        if not (mapped := _HEAD.get(part) or names.get_name(part)):
            raise unsupported(name, f"BERT has no tensor {key}")
        is_exact = tensor.ndim == 1 or mapped in _FULL_PRECISION
        yield (
            f"{mapped}.{'weight' if kind in ('weight', 'gamma') else 'bias'}",
            to_float32(tensor) if is_exact else tensor,
        )


def _write_tokenizer(writer: Any, folder: Path, words: int, size: int, name: str) -> None:
    tokenizer = read_object(folder / "tokenizer.json")
    for key, value in wordpiece_options(tokenizer, name).items():
        writer.add_bool(f"tokenizer.ggml.normalizer.{key}", value)
    ids, types = tokenizer["model"]["vocab"], gguf.TokenType
    # llama.cpp marks the starts of words instead of their other pieces.
    entries = {id: (token[2:] if token.startswith("##") else f"▁{token}", types.NORMAL) for token, id in ids.items()}
    for added in tokenizer.get("added_tokens", ()):
        entries[added["id"]] = added["content"], types.CONTROL if added["special"] else types.USER_DEFINED
    if max(entries) >= words:
        raise unsupported(name, f"its tokenizer has token {max(entries)}, but its weights only {words} tokens")
    tokens, kinds = zip(*(entries.get(id, (f"[PAD{id}]", types.UNUSED)) for id in range(size)), strict=True)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(kinds))
    for role, token in (("bos", "[CLS]"), ("sep", "[SEP]"), ("unk", "[UNK]"), ("pad", "[PAD]"), ("mask", "[MASK]")):
        getattr(writer, f"add_{role}_token_id")(ids[token])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(False)
