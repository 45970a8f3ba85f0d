"""Describes a model as Ollama's /api/tags, /api/ps and /api/show do."""

import hashlib

from llmrun.runtime.info import Info
from llmrun.server.http import Json
from llmrun.server.reply_fields import timestamp
from llmrun.store.quants import named_quant


def tags_entry(name: str, info: Info) -> Json:
    """Returns a model's entry in /api/tags. Its digest changes with the file, but reads none of the weights."""
    digest = hashlib.sha256(ascii((info.path, info.file_bytes, info.modified_at)).encode()).hexdigest()
    return {"name": name, "model": name, "size": info.file_bytes, "digest": digest, **_shared_fields(info)}


def ps_entry(status: Json, info: Info) -> Json:
    """Returns a loaded model's entry in /api/ps, where `size` is the memory that it holds."""
    devices = status["plan"]["devices"]
    held_bytes = [each["weights_bytes"] + each["kv_bytes"] + each["compute_bytes"] for each in devices]
    return tags_entry(status["name"], info) | {
        "size": sum(held_bytes),
        "size_vram": sum(held_bytes[1:]),  # the first device is the host's CPU
        "context_length": info.context,
    }


def show_card(info: Info) -> Json:
    """Returns the body of /api/show."""
    model_info = {
        "general.architecture": info.architecture,
        # Clients take this for the room that they have, so it is not the length that the model was trained for.
        f"{info.architecture}.context_length": info.context,
        f"{info.architecture}.embedding_length": info.width,
    }
    return {
        "modelfile": "",
        "parameters": f"num_ctx {info.context}",
        "template": info.chat_template,
        "model_info": model_info,
        **_shared_fields(info),
    }


def _shared_fields(info: Info) -> Json:
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": "",
        "quantization_level": named_quant(info.path.name),
    }
    return {"modified_at": timestamp(info.modified_at), "details": details, "capabilities": list(info.capabilities)}
