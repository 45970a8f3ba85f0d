"""This module recognises the GGUFs that only Ollama reads properly, and names a repository to use instead.

Ollama's converter wrote some models in layouts of its own, which its patches to llama.cpp (llama/compat in its source)
translate at each load. Other blobs in its store are standard, so a file is judged by its header alone, and only by
what unpatched llama.cpp refuses or misreads.
"""

import re
from dataclasses import dataclass

from llmrun.store.catalogue import catalogue
from llmrun.store.external_stores import ollama_names
from llmrun.store.gguf_header import Header

# llama.cpp knows these by other names, or not at all.
_OLLAMA_ARCHITECTURES = (
    *("deepseekocr", "glm4moelite", "glmocr", "gptoss"),
    *("mllama", "nemotron_h_omni", "olmo3", "qwen25vl"),
)
# llama.cpp refuses a file with any tensor that it has no use for, and it has none for these.
_FOREIGN_TENSORS = {
    r"(v|a|mm|model\.vision_tower)\.": "its vision or audio tensors are inside the model's file",
    r"mtp\.": "its MTP tensors have Ollama's names",
    r"dense\.0\.|blk\.\d+\.(ssm_dt$|ffn_latent_in\.)": "its tensors have Ollama's names",
}
# llama.cpp loads a file with one of these keys, but looks for the setting under another, and so takes a default.
_MISREAD_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "laguna.rope.swa.freq_base": "laguna.rope.freq_base_swa",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
}
# A standard GGUF of each architecture, for a blob whose own name is not in the catalogue.
_REPOSITORIES = {
    "bert": "Casual-Autopsy/snowflake-arctic-embed-l-v2.0-gguf",
    "deepseekocr": "ggml-org/DeepSeek-OCR-GGUF",
    "gemma-embedding": "ggml-org/embeddinggemma-300M-GGUF",
    "gemma3": "ggml-org/gemma-3-4b-it-GGUF",
    "gemma3n": "unsloth/gemma-3n-E4B-it-GGUF",
    "gemma4": "ggml-org/gemma-4-E4B-it-GGUF",
    "glm4moelite": "unsloth/GLM-4.7-Flash-GGUF",
    "glmocr": "ggml-org/GLM-OCR-GGUF",
    "gptoss": "ggml-org/gpt-oss-20b-GGUF",
    "laguna": "unsloth/Laguna-S-2.1-GGUF",
    "lfm2": "LiquidAI/LFM2.5-1.2B-Thinking-GGUF",
    "llama4": "ggml-org/Llama-4-Scout-17B-16E-Instruct-GGUF",
    "mistral3": "mistralai/Ministral-3-8B-Instruct-2512-GGUF",
    "mllama": "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF",  # Llama 3.2 Vision's text model
    "nemotron_h_moe": "ggml-org/Nemotron-3-Super-120B-GGUF",
    "nemotron_h_omni": "ggml-org/NVIDIA-Nemotron-3-Nano-30B-A3B-GGUF",
    "olmo3": "unsloth/Olmo-3-7B-Instruct-GGUF",
    "qwen25vl": "ggml-org/Qwen2.5-VL-7B-Instruct-GGUF",
    "qwen35": "unsloth/Qwen3.5-9B-GGUF",
    "qwen35moe": "unsloth/Qwen3.5-35B-A3B-GGUF",
    "qwen3next": "unsloth/Qwen3-Coder-Next-GGUF",
    "qwen3vl": "Qwen/Qwen3-VL-2B-Instruct-GGUF",
    "qwen3vlmoe": "unsloth/Qwen3-VL-30B-A3B-Instruct-GGUF",
}


@dataclass(frozen=True)
class OllamaLayout:
    """Says why a file needs Ollama's patches. As text, it is the rest of a sentence about the file."""

    cause: str
    loads: bool  # llama.cpp takes the file, but computes or tokenizes wrongly
    instead: str  # names a repository

    def __str__(self) -> str:
        outcome = "answers worse" if self.loads else "can't load"
        return f"{outcome} without Ollama's patches to llama.cpp: {self.cause}. Use {self.instead} instead."


def ollama_layout(header: Header) -> OllamaLayout | None:
    """Returns why the model needs Ollama's patches, or None if it doesn't."""
    if cause := _why_refused(header):
        return OllamaLayout(cause, loads=False, instead=_replacement(header))
    if cause := _why_misread(header):
        return OllamaLayout(cause, loads=True, instead=_replacement(header))
    return None


def _why_refused(header: Header) -> str | None:
    architecture = header.metadata.get("general.architecture")
    tensors = header.tensor_bytes
    if architecture in _OLLAMA_ARCHITECTURES:
        return f"its architecture, {architecture}, is Ollama's own"
    is_blob = header.path.name.startswith("sha256-")
    if architecture not in _REPOSITORIES and not is_blob:  # It may be meant for any other program.
        return None
    for pattern, cause in _FOREIGN_TENSORS.items():
        if any(map(re.compile(pattern).match, tensors)):
            return cause
    match architecture:
        case "gemma3" if header.of_architecture("attention.layer_norm_rms_epsilon") is None:
            return "it lacks settings that Ollama fills in"
        case "gemma3n" if len(set(header.embedding_rows.values())) > 1:
            return "its two tables of embeddings differ in length"
        case "lfm2" if "output_norm.weight" in tensors and "token_embd_norm.weight" not in tensors:
            return "its tensors have Ollama's names"
        case "laguna" if "blk.0.attn_g.weight" in tensors:
            return "its tensors have Ollama's names"
        case "bert" if "tokenizer.ggml.precompiled_charsmap" in header.string_arrays:
            return "its tokenizer is stored in Ollama's way"
    return None


def _why_misread(header: Header) -> str | None:
    metadata = header.metadata
    if any(theirs in metadata and standard not in metadata for theirs, standard in _MISREAD_KEYS.items()):
        return "its RoPE settings have Ollama's names"
    if (metadata.get("tokenizer.ggml.pre"), metadata.get("tokenizer.ggml.model")) == ("gemma4", "llama"):
        return "it names the wrong kind of tokenizer"
    return None


def _replacement(header: Header) -> str:
    """Returns the catalogue's repository for Ollama's name of the blob, or else one of the same architecture."""
    entries = catalogue().entries
    for name in ollama_names(header.path):
        model, _, tag = name.partition(":")
        if entry := entries.get(f"{model}:{tag.partition('-')[0]}"):  # A tag may go on, as in 27b-it-q8_0.
            return entry.repo
    is_embedding_gemma = "dense.0.weight" in header.tensor_bytes  # Ollama calls it gemma3.
    architecture = "gemma-embedding" if is_embedding_gemma else header.metadata.get("general.architecture")
    repo = _REPOSITORIES.get(str(architecture))
    return f"a standard GGUF such as {repo}" if repo else "a standard GGUF of it"
