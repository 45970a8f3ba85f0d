"""Writes tiny models with each kind of draft head, whose guesses follow from the model's hidden rows alone.

A printable character has a dimension of its own. The output layer gives it a usual successor and a rival, and the
random blocks between add enough noise for the rival to win now and then. A head moves the hidden row of the token
before the last on by two usual successors. So it is mostly right with the right rows, and never with others.
"""

import gguf
import numpy as np

from tests.support import tiny

WIDTH, HEADS, HEAD, HIDDEN, STATE, VOCABULARY = 128, 2, 64, 128, 32, 259
BLOCKS = 4
KINDS = ("mtp", "mtp-beside", "assistant", "eagle3", "dflash")
DFLASH_TOKENS = 3

_PRINTABLE = np.arange(33, 127)
_CONSTANT = 0  # a dimension that is the same for all tokens
_TARGET_LAYERS = [1, 2, 3]
_NOISE = 0.3
_RIVAL = 0.85


def _cycle(seed):
    """Returns the matrix that takes each character's dimension to that of the next in a random cycle."""
    order = np.random.default_rng(seed).permutation(_PRINTABLE)
    matrix = np.zeros((WIDTH, WIDTH))
    matrix[np.roll(order, -1), order] = 1
    return matrix


_USUAL = _cycle(1)
_NEXT = _USUAL + np.diag(np.arange(WIDTH) == _CONSTANT)
_OUTPUT = np.eye(VOCABULARY, WIDTH) @ (_USUAL + _RIVAL * _cycle(2))
_EMBEDDINGS = 8 * np.eye(WIDTH)[np.where(np.isin(range(VOCABULARY), _PRINTABLE), range(VOCABULARY), 1)]
_EMBEDDINGS[:, _CONSTANT] = 8


def write(kind, folder):
    """Returns the model's path. Its head is inside it for "mtp", and otherwise beside it, at `head_path`."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    model, head = {"assistant": _gemma4, "eagle3": _eagle3, "dflash": _dflash}.get(kind, _qwen35)(rng)
    path = folder / "tiny-F32.gguf"
    if kind == "mtp":
        _write(path, head[0], head[1], model[2] | head[2])
    else:
        _write(path, *model)
        _write(head_path(kind, path), *head)
    return path


def write_gemma3(path):
    """Writes a model of the same width, for which llama.cpp has no heads."""
    norms = {name: np.ones(WIDTH) for name in ("post_attention_norm", "post_ffw_norm")} | _head_norms()
    _, _, tensors = _llama(np.random.default_rng(0))
    _write(path, "gemma3", {}, tensors | _with_blocks([norms] * BLOCKS))
    return path


def head_path(kind, model):
    return model.with_name(f"{kind if kind in ('eagle3', 'dflash') else 'mtp'}-{model.name}")


def _matrix(rng, rows, columns, scale=1.0):
    return rng.normal(size=(rows, columns)) * scale / columns**0.5


def _feed_forward(rng, width=WIDTH):
    gate, up = _matrix(rng, HIDDEN, width), _matrix(rng, HIDDEN, width)
    return {"ffn_gate": gate, "ffn_up": up, "ffn_down": _matrix(rng, width, HIDDEN, _NOISE)}


def _attention(rng, inputs=WIDTH):
    projections = {f"attn_{part}": _matrix(rng, WIDTH, inputs, 1.5) for part in "qkv"}
    return projections | {"attn_norm": np.ones(WIDTH), "attn_output": _matrix(rng, WIDTH, WIDTH, _NOISE)}


def _head_norms():
    return {"attn_q_norm": np.full(HEAD, 1.5), "attn_k_norm": np.full(HEAD, 1.5)}


def _with_blocks(blocks, first=0, **others):
    tensors = {"token_embd": _EMBEDDINGS, "output_norm": np.ones(WIDTH), "output": _OUTPUT} | others
    for index, block in enumerate(blocks, first):
        tensors |= {f"blk.{index}.{name}": values for name, values in block.items()}
    return {name: values for name, values in tensors.items() if values is not None}


def _llama(rng):
    blocks = [_attention(rng) | _feed_forward(rng) | {"ffn_norm": np.ones(WIDTH)} for _ in range(BLOCKS)]
    return "llama", {}, _with_blocks(blocks)


def _qwen35(rng):
    def common():
        return _feed_forward(rng) | {"attn_norm": np.ones(WIDTH), "post_attention_norm": np.ones(WIDTH)}

    def full():
        return common() | _attention(rng) | _head_norms() | {"attn_q": _matrix(rng, 2 * WIDTH, WIDTH)}

    def linear():
        return common() | {
            "attn_qkv": _matrix(rng, 6 * STATE, WIDTH),
            "attn_gate": _matrix(rng, 2 * STATE, WIDTH),
            "ssm_conv1d": _matrix(rng, 6 * STATE, 4),
            "ssm_alpha": _matrix(rng, 2, WIDTH),
            "ssm_beta": _matrix(rng, 2, WIDTH),
            "ssm_dt.bias": np.zeros(2),
            "ssm_a": np.full(2, -0.2),
            "ssm_norm": np.ones(STATE),
            "ssm_out": _matrix(rng, WIDTH, 2 * STATE, _NOISE),
        }

    settings = {
        "full_attention_interval": 2,
        "rope.dimension_count": 16,
        "rope.dimension_sections": [3, 3, 2, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 2 * STATE,
        "ssm.state_size": STATE,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 2,
    }
    model = _with_blocks([linear(), full(), linear(), full()])
    joining = {"nextn.enorm": np.ones(WIDTH), "nextn.hnorm": np.ones(WIDTH)}
    head = full() | joining | {"nextn.eh_proj": np.hstack([np.zeros((WIDTH, WIDTH)), _NEXT])}
    head_settings = settings | {"block_count": BLOCKS + 1, "nextn_predict_layers": 1}
    return ("qwen35", settings, model), ("qwen35", head_settings, _with_blocks([head], first=BLOCKS))


def _gemma4(rng):
    def block(width):
        norms = {name: np.ones(width) for name in ("attn_norm", "ffn_norm")}
        noise = {name: np.full(width, _NOISE / 2) for name in ("post_attention_norm", "post_ffw_norm")}
        attention = {"attn_q": _matrix(rng, WIDTH, width), "attn_output": _matrix(rng, width, WIDTH)}
        return norms | noise | attention | _feed_forward(rng, width) | {"attn_q_norm": np.full(HEAD, 0.3)}

    def keys():
        return {
            "attn_k": _matrix(rng, WIDTH, WIDTH),
            "attn_v": _matrix(rng, WIDTH, WIDTH),
            "attn_k_norm": np.ones(HEAD),
        }

    settings = {
        "attention.sliding_window": 16,
        "attention.sliding_window_pattern": [True, True, True, False],
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
        "embedding_length_per_layer_input": 0,
    }
    frequencies = np.ones(HEAD // 2)
    blocks = [block(WIDTH) | keys() for _ in range(BLOCKS)]
    model = _with_blocks(blocks, token_embd=_EMBEDDINGS / WIDTH**0.5, rope_freqs=frequencies)

    width = WIDTH + 32  # it must differ from the model's
    widen = np.eye(width, WIDTH)
    head = _with_blocks(
        [block(width) | {"layer_output_scale": np.ones(1)} for _ in range(2)],
        token_embd=_OUTPUT @ widen.T,
        output=None,
        output_norm=np.ones(width),
        rope_freqs=frequencies,
        **{"nextn.pre_projection": widen @ np.hstack([0 * _NEXT, _NEXT]), "nextn.post_projection": widen.T},
    )
    head_settings = settings | {
        "block_count": 2,
        "nextn_predict_layers": 2,
        "embedding_length": width,
        "embedding_length_out": WIDTH,
        "attention.sliding_window_pattern": [True, False],
    }
    return ("gemma4", settings, model), ("gemma4-assistant", head_settings, head)


def _fusion():
    return np.hstack([share * np.eye(WIDTH) for share in (0.5, 0.3, 0.2)])


def _eagle3(rng):
    """The feed-forward network's gate is constant, so it is linear, and its result swamps its input."""
    gate = np.zeros((HIDDEN, WIDTH))
    gate[:, _CONSTANT] = 1
    block = _attention(rng, inputs=2 * WIDTH) | {"attn_norm_2": np.ones(WIDTH), "ffn_norm": np.ones(WIDTH)}
    block |= {"ffn_gate": gate, "ffn_up": _NEXT, "ffn_down": 2 * np.eye(WIDTH)}
    settings = {"block_count": 1, "target_layers": _TARGET_LAYERS, "target_hidden_size": WIDTH}
    head = _with_blocks([block], token_embd=None, output=None, fc=_fusion())
    return _llama(rng), ("eagle3", settings | {"norm_before_residual": True}, head)


def _dflash(rng):
    """One head of attention looks back by a whole block, by RoPE, and moves the row there on by as many successors."""
    distance = DFLASH_TOKENS + 1
    angles = distance * 10.0 ** (-np.arange(WIDTH // 2) / (WIDTH // 2))
    queries, keys = np.zeros((2, WIDTH, WIDTH))
    queries[:, _CONSTANT] = np.concatenate([np.cos(angles), -np.sin(angles)])
    keys[: WIDTH // 2, _CONSTANT] = 1
    block = _feed_forward(rng) | {name: np.ones(WIDTH) for name in ("attn_norm", "ffn_norm", "attn_k_norm")}
    block |= {"attn_q": queries, "attn_k": keys, "attn_q_norm": np.full(WIDTH, 8.0), "attn_v": np.eye(WIDTH)}
    block["attn_output"] = np.linalg.matrix_power(_NEXT, distance - 1)
    settings = {
        "block_count": 1,
        "block_size": distance,
        "target_layers": _TARGET_LAYERS,
        "rope.freq_base": 10.0,
        "attention.head_count": 1,
        "attention.head_count_kv": 1,
        "attention.key_length": WIDTH,
        "attention.value_length": WIDTH,
    }
    others = {"token_embd": None, "output": None, "fc": _fusion(), "enc.output_norm": np.ones(WIDTH)}
    return _llama(rng), ("dflash", settings, _with_blocks([block], **others))


def _write(path, architecture, settings, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    usual = {
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": BLOCKS,
        "attention.head_count": HEADS,
        "attention.head_count_kv": HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in (usual | settings).items():
        adders[type(value)](f"{architecture}.{key}", value)
    tiny.write_vocabulary(writer)
    writer.add_mask_token_id(VOCABULARY - 1)
    writer.add_chat_template(tiny.TEMPLATE)
    for name, values in tensors.items():
        writer.add_tensor(name if name.endswith((".bias", "ssm_a")) else f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
