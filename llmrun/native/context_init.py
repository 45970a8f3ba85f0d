"""Makes a `llama_context` from its parameters, for the engine and for dry loads alike."""

from llmrun.config.context_params import ContextParams
from llmrun.config.load_options import CACHE_TYPES, FLASH_ATTENTION
from llmrun.errors import ModelError
from llmrun.native.library import llama
from llmrun.native.log import recording
from llmrun.native.model import NativeModel, load_error


def new_context(model: NativeModel, params: ContextParams) -> tuple[int, str]:
    """Returns a pointer to a new `llama_context`, and what llama.cpp logged while making it."""
    struct = llama.llama_context_default_params()
    # llama.cpp clamps the batch to n_ctx, and aborts if that leaves fewer tokens than sequences.
    struct.n_ctx = max(params.context, params.sequences)
    struct.n_batch = max(params.batch_size, params.sequences)
    struct.n_ubatch = params.ubatch_size
    struct.n_seq_max = params.sequences
    struct.n_outputs_max = params.outputs
    struct.n_threads = params.threads
    struct.n_threads_batch = params.threads
    struct.flash_attn_type = FLASH_ATTENTION[params.flash_attention]
    struct.type_k = CACHE_TYPES[params.cache_type_k].number
    struct.type_v = CACHE_TYPES[params.cache_type_v].number
    struct.kv_unified = True
    # A sliding-window model gets a full-size cache, so that it can go back to the start of its last reply.
    # llama.cpp never reuses cells that sequences share, so a cache the size of the window would fill up.
    struct.swa_full = True
    struct.no_perf = True
    if model.pooling:
        struct.embeddings = True
        struct.pooling_type = model.pooling
    with recording() as log:
        pointer = llama.llama_init_from_model(model.pointer, struct)
    if not pointer:
        what = f"llama.cpp can't make a context of {params.context} tokens"
        raise load_error(what, log, model.layout, "Check -c, -ctk, -ctv and -fa against the model.")
    if not (model.pooling or llama.llama_get_memory(pointer)):
        raise ModelError("This model writes no text, and doesn't say how to pool its vectors. Take another GGUF of it.")
    return pointer, log.text
