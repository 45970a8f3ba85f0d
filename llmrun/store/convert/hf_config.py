"""The configuration of a safetensors model, and whether it is one that llmrun can convert."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llmrun.errors import ModelError

_ARCHITECTURES = ("LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM")
_BERTS = ("BertModel", "BertForSequenceClassification")


def unsupported(name: str, what: str) -> ModelError:
    return ModelError(
        f"llmrun can't convert {name}: {what}. It converts the Llama family and BERT, but runs any GGUF. To find one, "
        f"search huggingface.co for '{Path(name).name} GGUF' and give llmrun that OWNER/REPO. To make one, run "
        "convert_hf_to_gguf.py from llama.cpp's source."
    )


def read_object(path: Path, required: bool = True) -> dict[str, Any]:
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
    """With the position settings under "rope", whichever version of transformers wrote them."""
    config = read_object(folder / "config.json")
    architecture = (config.get("architectures") or [config.get("model_type", "not named")])[0]
    if architecture in _BERTS:
        return {**config, "is_bert": True}
    if architecture not in _ARCHITECTURES:
        raise unsupported(name, f"its architecture is {architecture}")
    if "quantization_config" in config:
        raise unsupported(name, "its weights are already quantised for another runtime")
    if config.get("hidden_act", "silu") != "silu":
        raise unsupported(name, f"its activation is {config['hidden_act']}")
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise unsupported(name, f"it scales positions by {rope['rope_type']}")
    return {**config, "rope": rope}


def with_sizes(config: dict[str, Any]) -> dict[str, Any]:
    """With those that a configuration may leave implied. Raises KeyError where it lacks what they follow from."""
    return config | {
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "num_key_value_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        # llama.cpp's Llama has no sliding window, so it is exact only within one.
        "context_length": min(config["max_position_embeddings"], config.get("sliding_window") or 2**31),
    }


def weight_files(folder: Path, available: Collection[str], name: str) -> list[str]:
    """Repositories often hold a second copy of the weights in another layout, so the index decides."""
    index = read_object(folder / "model.safetensors.index.json", required=False)
    names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    for file in names:
        if file not in available:
            raise ModelError(f"{name} lacks its weights file {file}. Fetch all of the model's files.")
    return names
