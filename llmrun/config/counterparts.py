"""Names llmrun's counterpart for each keyword of llama-cpp-python's `Llama`, for the error that refuses it."""

from collections.abc import Collection, Iterable

from llmrun.config import checks
from llmrun.config.load_options import OPTION_NAMES
from llmrun.config.sampling_params import SETTINGS
from llmrun.errors import ArgumentError

_ON_BY_DEFAULT = "Leave it out: llmrun does that by default."
_NONE = "llmrun has no counterpart, so leave it out."

_RENAMED = {
    "n_ctx": "context",
    "n_batch": "batch_size",
    "n_ubatch": "ubatch_size",
    "n_threads": "threads",
    "n_threads_batch": "threads_batch",
    "n_gpu_layers": "gpu_layers",
    "n_seq_max": "parallel",
    "rpc_servers": "rpc",
    "flash_attn": "flash_attention",
    "kv_overrides": "metadata_overrides",
    "lora_path": "lora",
    "last_n_tokens_size": "repeat_last_n",
    "logits_processor": "logits_processors",
    "response_format": "schema",
    "functions": "tools",
    "function_call": "tool_choice",
}
_ADVICE = {name: f"In llmrun it is {ours}." for name, ours in _RENAMED.items()} | {
    "model_path": "Give the path as the first argument.",
    "repo_id": 'Give "OWNER/REPO:QUANT" as the first argument.',
    "filename": 'Give "OWNER/REPO:QUANT" as the first argument.',
    "type_k": 'In llmrun it is cache_type_k, with a name such as "q8_0".',
    "type_v": 'In llmrun it is cache_type_v, with a name such as "q8_0".',
    "rope_scaling_type": 'In llmrun it is rope_scaling, with a name such as "yarn".',
    "use_mmap": 'In llmrun it is load_mode, which is "none" without mmap.',
    "use_mlock": 'In llmrun it is load_mode="mmap+mlock".',
    "chat_format": "llmrun uses the model's own template, or that of chat_template_file.",
    "chat_handler": "llmrun uses the model's own template and projector, or those of chat_template_file and mmproj.",
    "embedding": "Leave it out: llmrun reads that from the model.",
    "pooling_type": 'llmrun reads that from the model. To change it, give pooling, with a name such as "mean".',
    "attention_type": "Leave it out: llmrun reads that from the model.",
    "logits_all": "Leave it out, and ask a request for logprobs or prompt_logprobs.",
    "echo": "Leave it out. For the prompt's log probabilities, ask for prompt_logprobs.",
    "verbose": 'Set the level of the logger "llmrun" instead.',
    "stream": "Call stream() or stream_completion() instead.",
    "stopping_criteria": "Give stop, or read a stream and cancel() it.",
    "model": "Leave it out: a Model is one model, and a Pool has several.",
    "penalize_nl": _ON_BY_DEFAULT,
    "offload_kqv": "llmrun keeps each block's KV cache on that block's device, so leave it out.",
    "op_offload": _ON_BY_DEFAULT,
    **dict.fromkeys(("mirostat_mode", "mirostat_tau", "mirostat_eta", "tfs_z", "lora_base", "lora_scale"), _NONE),
    **dict.fromkeys(("vocab_only", "numa", "no_perf", "swa_full", "spm_infill", "tokenizer"), _NONE),
}


def check_keywords(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raises ArgumentError for the first unknown keyword. If it is llama-cpp-python's or another call's, it says so."""
    for name in given:
        if name in known:
            continue
        refusal = f"{checks.brief(name)} is not a {kind}"
        if name in _ADVICE:
            raise ArgumentError(f"{refusal}, but llama-cpp-python's. {_ADVICE[name]}")
        if name in SETTINGS and "context" in known:
            raise ArgumentError(f"{refusal}, but a sampling setting. Give it to each request.")
        if name in OPTION_NAMES and "context" not in known:
            raise ArgumentError(f"{refusal}, but a load option. Give it to llmrun.load.")
        checks.known_names(kind, [name], known)
