"""This module says whether a safetensors BERT can be converted exactly, and how it pools."""

import json
from pathlib import Path
from typing import Any

from llmrun.config.context_params import CLS, MEAN, RANK
from llmrun.store.convert.hf_config import read_object, unsupported

# sentence-transformers writes these files.
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"


def is_reranker(config: dict[str, Any]) -> bool:
    """True for a cross-encoder, which scores a pair of texts, and False for a model that embeds."""
    return config.get("architectures") == ["BertForSequenceClassification"]


def pooling_of(folder: Path, config: dict[str, Any], name: str) -> int:
    """Returns llama.cpp's pooling type for the model. Raises ModelError if llama.cpp would compute it differently."""
    if config.get("hidden_act", "gelu") not in ("gelu", "gelu_new", "gelu_pytorch_tanh"):
        raise unsupported(name, f"its activation is {config['hidden_act']}")
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise unsupported(name, f"its positions are {config['position_embedding_type']}")
    if is_reranker(config):
        labels = len(config["id2label"]) if config.get("id2label") else config.get("num_labels", 2)
        if labels != 1:
            raise unsupported(name, f"it classifies into {labels} labels, where a reranker gives one score")
        return RANK
    modules = json.loads((folder / MODULES).read_bytes()) if (folder / MODULES).exists() else []
    for module in modules:
        if not module["type"].endswith(("Transformer", "Pooling", "Normalize")):
            raise unsupported(name, f"it has a module {module['type']}")
    pooling = read_object(folder / POOLING, required=False)
    # The file has either a flag for each mode, or the mode's name.
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    match modes or [str(pooling.get("pooling_mode"))]:
        case ["mean_tokens" | "mean"]:
            return MEAN
        case ["cls_token" | "cls"]:
            return CLS
    raise unsupported(name, f"its {POOLING} is missing, or names neither the mean nor the first token")


def wordpiece_options(tokenizer: dict[str, Any], name: str) -> dict[str, bool]:
    """Returns the normaliser's options. Raises ModelError unless the tokenizer is BERT's WordPiece."""
    match tokenizer:
        case {
            "model": {"type": "WordPiece", "continuing_subword_prefix": "##"},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "normalizer": {"type": "BertNormalizer", "handle_chinese_chars": True, "lowercase": bool(lowercase)},
        }:
            strip_accents = tokenizer["normalizer"].get("strip_accents")
            if strip_accents is None:  # BERT's normaliser then strips them if it lowercases.
                strip_accents = lowercase
            return {"lowercase": lowercase, "strip_accents": strip_accents}
    raise unsupported(name, "its tokenizer is not BERT's WordPiece")
