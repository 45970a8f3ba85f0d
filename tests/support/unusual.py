"""Writes tiny random models whose loading is unlike that of the kinds in `tiny`."""

import os

import gguf
import numpy as np

from tests.support import tiny
from tests.support.tiny import HEAD, HEADS, HIDDEN, WIDTH

TOKENS = 259
_EXPERTS = 4
_MOE = {"expert_count": _EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": HIDDEN}
_STREAMS, _RANK, _INDEX_HEAD = 4, 32, 64


def _of_shape(shape, names):
    return dict.fromkeys(names.split(), shape)


def _mixer(name, outputs, scales):
    return {f"{name}_fn": (outputs, _STREAMS * WIDTH), f"{name}_base": (outputs,), f"{name}_scale": (scales,)}


_OUTSIDE = _of_shape((TOKENS, WIDTH), "token_embd output")
_NORMS = _of_shape((WIDTH,), "attn_norm ffn_norm")
_ATTENTION = {
    **_of_shape((HEAD,), "attn_q_norm attn_k_norm"),
    **_of_shape((WIDTH, WIDTH), "attn_q attn_k attn_v attn_output"),
}
_DENSE = _of_shape((HIDDEN, WIDTH), "ffn_gate ffn_up") | {"ffn_down": (WIDTH, HIDDEN)}
_DEEPSEEK = {
    **_MOE,
    "attention.head_count_kv": 1,
    "rope.dimension_count": HEAD // 2,
    "attention.sliding_window": 16,
    "attention.q_lora_rank": _RANK,
    "attention.output_group_count": 1,
    "attention.output_lora_rank": _RANK,
    "attention.compress_rope_freq_base": 1e4,
    "attention.indexer.head_count": HEADS,
    "attention.indexer.key_length": _INDEX_HEAD,
    "attention.indexer.top_k": 4096,
    "hyper_connection.count": _STREAMS,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
    "hash_layer_count": 0,
    "expert_shared_count": 1,
    "expert_gating_func": 4,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": True,
    "swiglu_clamp_exp": 10.0,
}
_DEEPSEEK_BLOCK = {
    **_NORMS,
    **_of_shape((_RANK, WIDTH), "attn_q_a attn_output_a"),
    **_of_shape((WIDTH, _RANK), "attn_q_b attn_output_b"),
    **_of_shape((_EXPERTS, HIDDEN, WIDTH), "ffn_gate_exps ffn_up_exps"),
    **_of_shape((HIDDEN, WIDTH), "ffn_gate_shexp ffn_up_shexp"),
    **_mixer("hc_attn", (2 + _STREAMS) * _STREAMS, 3),
    **_mixer("hc_ffn", (2 + _STREAMS) * _STREAMS, 3),
    "attn_sinks": (HEADS,),
    "attn_q_a_norm": (_RANK,),
    "attn_kv": (HEAD, WIDTH),
    "attn_kv_a_norm": (HEAD,),
    "ffn_gate_inp": (_EXPERTS, WIDTH),
    "exp_probs_b.bias": (_EXPERTS,),
    "ffn_down_exps": (_EXPERTS, WIDTH, HIDDEN),
    "ffn_down_shexp": (WIDTH, HIDDEN),
}
_INDEXER = {"indexer.proj": (HEADS, WIDTH), "indexer.attn_q_b": (HEADS * _INDEX_HEAD, _RANK)}


def write_deepseek4(path):
    """Each of its sequences has a cache of its own: a window, and the past compressed 4 and 128 times."""

    def compressor(name, head, ratio):
        rows = 2 * head if ratio == 4 else head
        parts = {"kv": (rows, WIDTH), "gate": (rows, WIDTH), "ape": (ratio, rows), "norm": (head,)}
        return {f"{name}_compressor_{part}": shape for part, shape in parts.items()}

    blocks = [
        _DEEPSEEK_BLOCK,
        _DEEPSEEK_BLOCK | compressor("attn", HEAD, 4) | compressor("indexer", _INDEX_HEAD, 4) | _INDEXER,
        _DEEPSEEK_BLOCK | compressor("attn", HEAD, 128),
    ]
    outside = _OUTSIDE | _mixer("output_hc", _STREAMS, 1)
    return _write(path, "deepseek4", _DEEPSEEK | {"attention.compress_ratios": [0, 4, 128]}, outside, blocks)


def write_deepseek41(path):
    """It is like DeepSeek V4, but its last block reads the compressed past of the block before."""
    settings = {
        **_DEEPSEEK,
        "attention.compress_ratios": [0, 2, 2],
        "attention.kv_source_layers": [1],
        "attention.indexer.source_layers": [1],
    }
    source = {
        **_of_shape((HEAD, WIDTH), "attn_compressor_kv attn_compressor_gate"),
        **_INDEXER,
        "attn_compressor_norm": (HEAD,),
        "indexer.attn_k": (_INDEX_HEAD, HEAD),
        "indexer.k_norm": (_INDEX_HEAD,),
    }
    blocks = [_DEEPSEEK_BLOCK, _DEEPSEEK_BLOCK | source, _DEEPSEEK_BLOCK]
    return _write(path, "deepseek41", settings, _OUTSIDE, blocks)


def write_qwen3_with_classifier(path):
    """It carries a reranker's `cls.output` tensor, but names no pooling."""
    return _write(path, "qwen3", {}, _OUTSIDE | {"cls.output": (1, WIDTH)}, [_NORMS | _ATTENTION | _DENSE] * 2)


def write_plamo2(path):
    """llama.cpp's graph for its recurrent blocks is right for only one sequence at a time."""
    inner, state, step = 2 * WIDTH, 16, 64
    settings = {
        "attention.head_count_kv": [HEADS, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": HEADS,
        "ssm.group_count": 0,
    }
    block = {
        **_NORMS,
        **_of_shape((WIDTH,), "post_attention_norm. post_ffw_norm."),
        "ffn_up": (2 * HIDDEN, WIDTH),
        "ffn_down": (WIDTH, HIDDEN),
    }
    attention = {
        **_of_shape((HEADS, HEAD), "attn_q_norm attn_k_norm"),
        "attn_qkv": (3 * WIDTH, WIDTH),
        "attn_output": (WIDTH, WIDTH),
    }
    recurrent = {
        **_of_shape((HEADS,), "ssm_a. ssm_d. ssm_dt.bias"),
        **_of_shape((state,), "ssm_b_norm. ssm_c_norm."),
        "ssm_in": (2 * inner, WIDTH),
        "ssm_conv1d": (inner, 4),
        "ssm_x": (step + 2 * state, inner),
        "ssm_dt": (HEADS, step),
        "ssm_dt_norm.": (step,),
        "ssm_out": (WIDTH, inner),
    }
    return _write(path, "plamo2", settings, _OUTSIDE, [block | attention, block | recurrent])


def write_dots3note(path):
    """Its sliding window's pool lies beside an indexed one, and a partial state holds both."""
    rope = HEAD // 2
    settings = {
        **_MOE,
        **dict.fromkeys(["attention.q_lora_rank", "attention.kv_lora_rank", "attention.kv_lora_rank_swa"], _RANK),
        **{f"attention.{part}_length_mla{kind}": HEAD for part in ("key", "value") for kind in ("", "_swa")},
        "attention.head_count_kv": 1,
        "attention.key_length": _RANK + rope,
        "attention.value_length": _RANK,
        "attention.sliding_window": 16,
        "attention.sliding_window_pattern": [False, True],
        "attention.indexer.head_count": HEADS,
        "attention.indexer.key_length": _INDEX_HEAD,
        "attention.indexer.top_k": 4096,
        "attention.indexer.types": [True, False],
        "rope.dimension_count": rope,
        "rope.freq_base_swa": 1e4,
        "leading_dense_block_count": 2,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
    }
    block = {
        **_NORMS,
        **_DENSE,
        **_of_shape((_RANK,), "attn_q_a_norm attn_kv_a_norm"),
        "attn_k_norm": (rope,),
        "attn_q_a": (_RANK, WIDTH),
        "attn_q_b": (WIDTH, _RANK),
        "attn_kv_a_mqa": (_RANK + rope, WIDTH),
        "attn_k_b": (HEADS, _RANK, HEAD - rope),
        "attn_v_b": (HEADS, HEAD, _RANK),
        "attn_output": (WIDTH, WIDTH),
        "attn_gate": (HEADS, WIDTH),
    }
    indexer = {
        **_INDEXER,
        **_of_shape((_INDEX_HEAD,), "indexer.k_norm indexer.k_norm.bias"),
        "indexer.attn_k": (_INDEX_HEAD, WIDTH),
    }
    return _write(path, "dots3note", settings, _OUTSIDE, [block | indexer, block])


def write_minimax_m3(path):
    """It has an indexer's cache, which the graph doesn't use if the context has several sequences."""
    settings = {
        **_MOE,
        "leading_dense_block_count": 2,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "attention.indexer.head_count": HEADS,
        "attention.indexer.key_length": _INDEX_HEAD,
        "attention.indexer.top_k": 4,
        "attention.indexer.block_size": 16,
        "attention.indexer.local_blocks": 1,
        "attention.indexer.types": [False, True],
    }
    block = _NORMS | _ATTENTION | _DENSE
    indexer = {
        **_of_shape((_INDEX_HEAD,), "indexer.q_norm indexer.k_norm"),
        "indexer.q_proj": (HEADS * _INDEX_HEAD, WIDTH),
        "indexer.k_proj": (_INDEX_HEAD, WIDTH),
    }
    return _write(path, "minimax-m3", settings, _OUTSIDE, [block, block | indexer])


def write_inkling2(path):
    """Its embeddings and its output layer are padded past the vocabulary, and `vocab_size` counts the padding."""
    window, relative, taps = 16, 4, 3
    settings = {
        **_MOE,
        "vocab_size": TOKENS + 5,
        "vocab_size_unpadded": TOKENS,
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": [True, False],
        "attention.relative_length": relative,
        "attention.relative_extent": window,
        "attention.log_scale_floor": 4,
        "attn_res.block_size": 2,
        "shortconv.l_cache": taps,
        **dict.fromkeys(["attention.qk_clip", "attention.relative_clip", "attention.log_scale_alpha"], 1.0),
        **dict.fromkeys(["activation.situ_beta", "activation.situ_linear_beta"], 1.0),
    }
    block = {
        **_of_shape((WIDTH, WIDTH), "attn_q attn_k attn_v attn_output attn_gate"),
        **_of_shape((WIDTH, taps), "attn_k_conv attn_v_conv attn_post_conv ffn_post_conv"),
        **_of_shape((WIDTH,), "ffn_norm ffn_res_query"),
        "attn_q_clip": (HEADS, HEAD),
        "attn_sink_proj": (HEADS, WIDTH),
        "attn_rel": (HEADS * relative, WIDTH),
        "attn_rel_bias": (window, relative),
        "attn_rel_clip": (HEADS, relative),
        "ffn_gate_inp": (_EXPERTS, WIDTH),
        "ffn_gate_up_exps": (_EXPERTS, 2 * HIDDEN, WIDTH),
        "ffn_down_exps": (_EXPERTS, WIDTH, HIDDEN),
    }
    full_attention = {
        **_of_shape((WIDTH,), "attn_q_inp_norm attn_k_inp_norm attn_v_inp_norm"),
        **_of_shape((HEADS * taps, WIDTH), "attn_k_conv_proj attn_v_conv_proj"),
        "attn_res_query": (3, WIDTH),
    }
    outside = {
        **_of_shape((TOKENS + 5, WIDTH), "token_embd output"),
        **_of_shape((WIDTH,), "token_embd_norm output_res_query"),
    }
    return _write(path, "inkling2", settings, outside, [block | {"attn_norm": (WIDTH,)}, block | full_attention])


def write_cogvlm(path):
    """llama.cpp's graph for it computes logits for every token, whichever were asked for."""
    block = {
        **_NORMS,
        **_of_shape((3 * WIDTH, WIDTH), "attn_qkv vis_attn_qkv"),
        **_of_shape((WIDTH, WIDTH), "attn_output vis_attn_output"),
        **_of_shape((HIDDEN, WIDTH), "ffn_gate ffn_up vis_gate vis_up"),
        **_of_shape((WIDTH, HIDDEN), "ffn_down vis_down"),
    }
    return _write(path, "cogvlm", {}, _OUTSIDE, [block] * 2)


def write_gemma4(path, table_bytes):
    """Its table of embeddings for each layer has at least that size. The table is a hole, and takes no disk space."""
    tokens, blocks = 2**18, 2
    per_layer = -(-table_bytes // (4 * tokens * blocks))
    settings = {
        "vocab_size": tokens,
        "embedding_length_per_layer_input": per_layer,
        "attention.sliding_window": 16,
        "attention.sliding_window_pattern": [True, False],
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
    }
    block = {
        **_of_shape((WIDTH,), "attn_norm post_attention_norm ffn_norm post_ffw_norm post_norm"),
        **_ATTENTION,
        **_DENSE,
        "inp_gate": (per_layer, WIDTH),
        "proj": (WIDTH, per_layer),
    }
    outside = {
        "token_embd": (tokens, WIDTH),
        "rope_freqs": (HEAD // 2,),
        "per_layer_model_proj": (per_layer * blocks, WIDTH),
        "per_layer_proj_norm": (per_layer,),
        "per_layer_token_embd": (tokens, per_layer * blocks),
    }
    writer, shapes = _start(path, "gemma4", settings, outside, [block] * blocks)
    writer.add_tokenizer_model("none")
    sizes = [4 * int(np.prod(shape)) for shape in shapes.values()]
    for (name, shape), size in zip(shapes.items(), sizes, strict=True):
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, sum(writer.ggml_pad(size, writer.data_alignment) for size in (path.stat().st_size, *sizes)))
    return path


def _write(path, architecture, settings, outside, blocks):
    writer, shapes = _start(path, architecture, settings, outside, blocks)
    tiny.write_vocabulary(writer, "qq")
    tiny._write_tensors(writer, shapes)
    return path


def _start(path, architecture, settings, outside, blocks):
    """Returns a writer that has the settings, and the shapes of all tensors by their full names."""
    writer = gguf.GGUFWriter(path, architecture)
    common = {
        "context_length": 32768,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": len(blocks),
        "attention.head_count": HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in (common | settings).items():
        adders[type(value)](f"{architecture}.{key}", value)
    shapes = {"output_norm": (WIDTH,), **outside}
    for index, block in enumerate(blocks):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in block.items()}
    return writer, {_full_name(name): shape for name, shape in shapes.items()}


def _full_name(name):
    """A name that ends in a dot has no suffix."""
    return name.removesuffix(".") if name.endswith((".", ".bias")) else f"{name}.weight"
