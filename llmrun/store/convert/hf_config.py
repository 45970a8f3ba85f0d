"""This module reads a Hugging Face model's config.json and weight index, and refuses what can't be converted."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llmrun.errors import ModelError

WEIGHTS_INDEX = "model.safetensors.index.json"
PREPROCESSOR = "preprocessor_config.json"

_LLAMA_ARCHITECTURES = ("LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM")
_VISION_ARCHITECTURES = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
_BERT_ARCHITECTURES = ("BertModel", "BertForSequenceClassification")


def unsupported(name: str, reason: str) -> ModelError:
    """Returns the error for a model that can't be converted, with what the user can do instead."""
    return ModelError(
        f"llmrun can't convert {name}: {reason}. It converts the Llama family, SmolVLM and BERT, but runs any GGUF. "
        f"To find one, search huggingface.co for '{Path(name).name} GGUF' and give llmrun that OWNER/REPO. To make "
        "one, run convert_hf_to_gguf.py from llama.cpp's source."
    )


def read_object(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one for a missing file that is not required."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if required:
            raise ModelError(f"{path} is missing. Fetch all of the model's files.") from None
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} can't be read as JSON: {error}. Fetch it again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no JSON object. Fetch it again.")
    return content


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """Returns the folder's config.json. Raises ModelError if its model can't be converted.

    A BERT's gains the key "is_bert". A Llama's gains "rope", which holds all its RoPE settings.
    A SmolVLM's also has all keys of its Llama's, and gains "is_vision".
    """
    config = read_object(folder / "config.json")
    architectures = config.get("architectures")
    architecture = architectures[0] if architectures else config.get("model_type", "not named")
    if architecture in _BERT_ARCHITECTURES:
        return {**config, "is_bert": True}
    if architecture in _VISION_ARCHITECTURES and isinstance(config.get("text_config"), dict):
        config = _with_text_model_first(config, name)
    elif architecture not in _LLAMA_ARCHITECTURES:
        raise unsupported(name, f"its architecture is {architecture}")
    if "quantization_config" in config:
        raise unsupported(name, "its weights are already quantised for another runtime")
    if config.get("hidden_act", "silu") != "silu":
        raise unsupported(name, f"its activation is {config['hidden_act']}")
    # Versions of transformers differ in where they write these.
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise unsupported(name, f"it scales positions by {rope['rope_type']}")
    return {**config, "rope": rope}


def _with_text_model_first(config: dict[str, Any], name: str) -> dict[str, Any]:
    text = config["text_config"]
    if text.get("model_type", "llama") != "llama":
        raise unsupported(name, f"its text model is a {text['model_type']}")
    return {"scale_factor": 2, "vision_config": {}, **config, **text, "is_vision": True}


def with_sizes(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the configuration with the sizes that it may leave implied. Raises KeyError if they don't follow."""
    return config | {
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "num_key_value_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        # llama.cpp's Llama has no sliding window, so it is exact only within one.
        "context_length": min(config["max_position_embeddings"], config.get("sliding_window") or 2**31),
    }


def weight_files(folder: Path, available: Collection[str], name: str) -> list[str]:
    """Returns the names of the files of weights. Raises ModelError if one is not among those available.

    Repositories often hold a second copy of the weights in another layout, so the index decides.
    """
    index = read_object(folder / WEIGHTS_INDEX, required=False)
    names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    for file in names:
        if file not in available:
            raise ModelError(f"{name} lacks its weights file {file}. Fetch all of the model's files.")
    return names
