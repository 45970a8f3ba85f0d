"""Describes a model as Ollama's /api/tags, /api/ps and /api/show do."""

import hashlib
import json
import math
import time

from llmrun.config.sampling_params import SamplingParams
from llmrun.runtime.info import Info, spec_of
from llmrun.server.http import Json
from llmrun.server.reply_fields import timestamp
from llmrun.store.quants import named_quant

_FOR_EVER_S = 2**63 / 10**9  # Go's longest duration, which Ollama's CLI shows as "Forever"
_ALWAYS_SHOWN = ("temperature", "top_k", "top_p", "min_p")
_SHOWN_IF_SET = ("max_tokens", "seed", "typical_p", "repeat_penalty", "presence_penalty", "frequency_penalty")
_COUNT_UNITS = {"T": 10**12, "B": 10**9, "M": 10**6, "K": 10**3}


def tags_entry(name: str, info: Info) -> Json:
    """Returns a model's entry in /api/tags. Its digest changes with the file, but reads none of the weights."""
    digest = hashlib.sha256(ascii((info.path, info.file_bytes, info.modified_at)).encode()).hexdigest()
    return {"name": name, "model": name, "size": info.file_bytes, "digest": digest, **_shared_fields(info)}


def ps_entry(status: Json, info: Info, stays_s: float) -> Json:
    """Returns the entry in /api/ps of a model that stays loaded for that long. `size` is the memory that it holds."""
    plan = status["plan"]
    host = plan["devices"][0]
    held_bytes = [each["weights_bytes"] + each["kv_bytes"] + each["compute_bytes"] for each in plan["devices"]]
    # The host always holds the token embeddings. Ollama's "100% GPU" means that it computes nothing else.
    host_computes = host["blocks"] or host["output"] or plan["cpu_experts"]
    return tags_entry(status["name"], info) | {
        "size": sum(held_bytes),
        "size_vram": sum(held_bytes[1:] if host_computes else held_bytes),
        "context_length": info.context,
        "expires_at": timestamp(time.time() + min(stays_s, _FOR_EVER_S)),
    }


def show_card(info: Info, system: str | None) -> Json:
    """Returns the body of /api/show. `system` takes the place of the model's own system prompt."""
    spec = spec_of(info)
    model_info: Json = {
        "general.architecture": info.architecture,
        "general.parameter_count": spec.header.parameter_count,
        # Clients take this for the room that they have, so it is not the length that the model was trained for.
        f"{info.architecture}.context_length": info.context,
        f"{info.architecture}.embedding_length": info.width,
    }
    for key, value in spec.header.metadata.items():
        is_json = not isinstance(value, float) or math.isfinite(value)
        if is_json and not key.startswith("tokenizer.chat_template"):
            model_info.setdefault(key, value)
    return {
        "modelfile": "",
        "license": str(spec.header.metadata.get("general.license", "")),
        "parameters": "\n".join(f"{name} {json.dumps(value)}" for name, value in _parameters(info)),
        "template": info.chat_template,
        "system": system or spec.options.system or "",
        "model_info": model_info,
        **_shared_fields(info),
    }


def _parameters(info: Info) -> list[tuple[str, object]]:
    """Returns the options that hold for a request that sets none, by Ollama's names. Each stop string has an entry."""
    parameters: list[tuple[str, object]] = [("num_ctx", info.context)]
    if "completion" not in info.capabilities:
        return parameters
    defaults = spec_of(info).defaults
    for name in (*_ALWAYS_SHOWN, *_SHOWN_IF_SET):
        value = getattr(defaults, name)
        if name in _ALWAYS_SHOWN or value != getattr(SamplingParams(), name):
            parameters.append(("num_predict" if name == "max_tokens" else name, round(value, 6)))
    return parameters + [("stop", each) for each in defaults.stop]


def _shared_fields(info: Info) -> Json:
    header = spec_of(info).header
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": _short_count(header.parameter_count),
        "quantization_level": named_quant(info.path.name) or _file_type(header.metadata.get("general.file_type")),
        "context_length": info.context,
        "embedding_length": info.width,
    }
    return {"modified_at": timestamp(info.modified_at), "details": details, "capabilities": list(info.capabilities)}


def _short_count(count: int) -> str:
    """Returns a count as 134.5M or 27.4B."""
    return next((f"{count / value:.1f}{unit}" for unit, value in _COUNT_UNITS.items() if count >= value), str(count))


def _file_type(number: object) -> str:
    """Returns the quant that a header names, for a file such as a blob of Ollama's, whose name doesn't."""
    from gguf import LlamaFileType  # It is slow to import.

    return next((each.name.partition("_")[2] for each in LlamaFileType if each == number), "")
