"""Makes a `llama_context` from its parameters, for the engine and for dry loads alike."""

from typing import Any

from llmrun.config.architectures import LACK_PARTIAL_WINDOWS
from llmrun.config.context_params import ContextParams
from llmrun.config.heads import HeadKind
from llmrun.config.load_options import CACHE_TYPES, FLASH_ATTENTION
from llmrun.config.rope import ROPE_SCALING_TYPES, RopeOptions, given_rope_options
from llmrun.errors import ArgumentError, ModelError
from llmrun.native.library import llama
from llmrun.native.load_errors import load_error
from llmrun.native.log import recording
from llmrun.native.model import NativeModel
from llmrun.types.moe_cache import may_cache_experts


def new_context(model: NativeModel, params: ContextParams, target: int = 0) -> tuple[int, str]:
    """Returns a pointer to a new `llama_context`, and what llama.cpp logged while making it.

    A head's context needs `target`, the context of its model, and must be freed before that.
    """
    struct = llama.llama_context_default_params()
    # llama.cpp clamps the batch to n_ctx, and aborts if that leaves fewer tokens than sequences.
    struct.n_ctx = max(params.context, params.sequences)
    struct.n_batch = max(params.batch_size, params.sequences)
    struct.n_ubatch = params.ubatch_size
    struct.n_seq_max = params.sequences
    struct.n_outputs_max = params.outputs
    struct.n_threads = params.threads
    struct.n_threads_batch = params.threads_batch or params.threads
    struct.n_rs_seq = params.snapshots if model.shares_cells else 0
    struct.flash_attn_type = FLASH_ATTENTION[params.flash_attention]
    struct.type_k = CACHE_TYPES[params.cache_type_k].number
    struct.type_v = CACHE_TYPES[params.cache_type_v].number
    struct.kv_unified = True
    # Without `swa_full` the windows get a small pool, which `WindowPool` keeps from filling up.
    struct.swa_full = model.architecture in LACK_PARTIAL_WINDOWS or bool(model.head)
    struct.no_perf = True
    _set_rope(struct, params.rope, model)
    if may_cache_experts(model.layout):
        struct.moe_cache_size = params.moe_cache_bytes
    if model.pooling:
        struct.embeddings = True
        struct.pooling_type = model.pooling
    if model.head:
        struct.ctx_other = target
        if model.head.kind in (HeadKind.MTP, HeadKind.ASSISTANT):
            struct.ctx_type = llama.LLAMA_CONTEXT_TYPE_MTP
    with recording() as log:
        pointer = llama.llama_init_from_model(model.pointer, struct)
    if not pointer:
        what = f"llama.cpp can't make a context of {params.context} tokens"
        is_moe_cache = "MoE cache is too small" in log.text
        advice = "Raise --moe-cache-mib." if is_moe_cache else "Check -c, -ctk, -ctv and -fa against the model."
        raise load_error(what, log, model.layout, advice)
    if not (model.pooling or llama.llama_get_memory(pointer)):
        raise ModelError("This model writes no text, and doesn't say how to pool its vectors. Take another GGUF of it.")
    if model.hidden_rows:
        model.hidden_rows.enable(pointer)
    if model.head:
        llama.llama_set_causal_attn(pointer, model.head.is_causal)
    return pointer, log.text


def moe_cache_log(model: NativeModel, params: ContextParams) -> str:
    """Returns the lines in which llama.cpp gives the MoE cache's size on each device. A dry model allocates none."""
    if not (params.moe_cache_bytes and may_cache_experts(model.layout)):
        return ""
    context, log = new_context(model, params)
    llama.llama_free(context)
    return "".join(line for line in log.splitlines(keepends=True) if "MoE cache size" in line)


def _set_rope(struct: Any, rope: RopeOptions, model: NativeModel) -> None:
    """Sets the RoPE options that were given. Raises ArgumentError if the model has no RoPE."""
    given = given_rope_options(rope)
    if given and llama.llama_model_rope_type(model.pointer) == llama.LLAMA_ROPE_TYPE_NONE:
        raise ArgumentError(f"This model has no RoPE to scale. Leave out {', '.join(given)}.")
    values = {
        "rope_scaling_type": ROPE_SCALING_TYPES[rope.rope_scaling] if rope.rope_scaling else None,
        "rope_freq_base": rope.rope_freq_base,
        "rope_freq_scale": rope.freq_scale,
        "yarn_orig_ctx": rope.yarn_orig_ctx,
        "yarn_ext_factor": rope.yarn_ext_factor,
        "yarn_attn_factor": rope.yarn_attn_factor,
        "yarn_beta_slow": rope.yarn_beta_slow,
        "yarn_beta_fast": rope.yarn_beta_fast,
    }
    for name, value in values.items():
        if value is not None:
            setattr(struct, name, value)
