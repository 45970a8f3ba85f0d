"""Writes GGUF models with random weights, small enough to load at once. A token is a byte."""

import gguf
import numpy as np

WIDTH, HEADS, HIDDEN, BLOCKS = 64, 2, 96, 6
HEAD = WIDTH // HEADS
BOS, EOS = 256, 257
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

_ATTENTION = {f"attn_{part}.weight": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
_HEAD_NORMS = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
_DENSE = {"ffn_gate.weight": (HIDDEN, WIDTH), "ffn_up.weight": (HIDDEN, WIDTH), "ffn_down.weight": (WIDTH, HIDDEN)}
_NORMS = {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
_EXPERTS = {name.replace(".", "_exps."): (4, *shape) for name, shape in _DENSE.items()}
_CONVOLUTION = {
    "shortconv.conv.weight": (WIDTH, 3),
    "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
    "shortconv.out_proj.weight": (WIDTH, WIDTH),
}
_MAMBA = {
    "attn_norm.weight": (WIDTH,),
    "ssm_in.weight": (4 * WIDTH, WIDTH),
    "ssm_conv1d.weight": (2 * WIDTH, 4),
    "ssm_conv1d.bias": (2 * WIDTH,),
    "ssm_x.weight": (8 + 2 * 16, 2 * WIDTH),
    "ssm_dt.weight": (2 * WIDTH, 8),
    "ssm_dt.bias": (2 * WIDTH,),
    "ssm_a": (2 * WIDTH, 16),
    "ssm_d": (2 * WIDTH,),
    "ssm_out.weight": (WIDTH, 2 * WIDTH),
}
_GEMMA = {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,), **_HEAD_NORMS}

# The architecture, its settings, and the tensors of even and odd blocks.
KINDS = {
    "llama": ("llama", {}, [_NORMS | _ATTENTION | _DENSE]),
    "moe": (
        "llama",
        {"expert_count": 4, "expert_used_count": 2},
        [_NORMS | _ATTENTION | _EXPERTS | {"ffn_gate_inp.weight": (4, WIDTH)}],
    ),
    "sliding": ("gemma3", {"attention.sliding_window": 16}, [_NORMS | _ATTENTION | _DENSE | _GEMMA]),
    "recurrent": (
        "mamba",
        {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * WIDTH, "ssm.state_size": 16, "ssm.time_step_rank": 8},
        [_MAMBA],
    ),
    "hybrid": (
        "lfm2",
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, HEADS] * (BLOCKS // 2)},
        [_NORMS | _DENSE | _CONVOLUTION, _NORMS | _DENSE | _ATTENTION | _HEAD_NORMS],
    ),
}
KINDS["hybrid-sliding"] = ("lfm2", {**KINDS["hybrid"][1], "attention.sliding_window": 16}, KINDS["hybrid"][2])


def write(kind, path, template=TEMPLATE, shards=1, metadata=None, seed=0, pair="qq"):
    """Returns the path, or with several shards that of the first. `pair` is the one token of two letters."""
    architecture, settings, blocks = KINDS[kind]
    final_norm = "token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight"
    shapes = {"token_embd.weight": (259, WIDTH), "output.weight": (259, WIDTH), final_norm: (WIDTH,)}
    for block in range(BLOCKS):
        shapes |= {f"blk.{block}.{name}": shape for name, shape in blocks[block % len(blocks)].items()}

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=-(-len(shapes) // shards) if shards > 1 else 0)
    settings = {
        "context_length": 32768,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": BLOCKS,
        "attention.head_count": HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **settings,
    }
    for key, value in {
        **{f"{architecture}.{key}": value for key, value in settings.items()},
        **(metadata or {}),
    }.items():
        {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)](key, value)
    write_vocabulary(writer, pair)
    if template:
        writer.add_chat_template(template)
    _write_tensors(writer, shapes, seed)
    return path if shards == 1 else path.with_name(f"{path.stem}-00001-of-{shards:05}.gguf")


def write_lora(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 16.0)
    _write_tensors(writer, {"blk.0.attn_v.weight.lora_a": (4, WIDTH), "blk.0.attn_v.weight.lora_b": (WIDTH, 4)})
    return path


def write_vocabulary(writer, pair="qq"):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, "<s>", "</s>", pair])
    writer.add_token_types([1] * 256 + [3, 3, 1])
    writer.add_token_merges([" ".join(pair)])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(True)


def _write_tensors(writer, shapes, seed=0):
    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        values = rng.normal(size=shape) / shape[-1] ** 0.5
        values = 1 + values if "norm" in name else -abs(values) / 10 if name.endswith("ssm_a") else values
        writer.add_tensor(name, (values * (4 if name == "output.weight" else 1)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
