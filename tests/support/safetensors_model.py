"""A small Llama with random weights, as transformers would save it, and its forward pass in numpy."""

import json
import pydoc_data.topics

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from llmrun.store.convert.tokenizer_kind import LLAMA3_PATTERN, TEKKEN_PATTERN

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, BLOCKS, VOCABULARY = 64, 4, 2, 16, 96, 2, 1024
SPECIAL = ["<unk>", "<s>", "</s>"]


def train_tokenizer(kind):
    by_bytes = kind not in ("sentencepiece", "metaspace")
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama3", "tekken"), byte_fallback=not by_bytes))
    split = {"llama3": LLAMA3_PATTERN, "tekken": TEKKEN_PATTERN, "unknown": r"\w+"}.get(kind)
    if by_bytes:
        first = [pre_tokenizers.Split(Regex(split), "isolated")] if split else []
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, last])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    byte_tokens = [] if by_bytes else [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=SPECIAL + byte_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if by_bytes else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator("\n".join(pydoc_data.topics.topics.values()).splitlines()[:4000], trainer)
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = saved["added_tokens"][: len(SPECIAL)]
    return Tokenizer.from_str(json.dumps(saved))


def write(folder, tokenizer="gpt2", dtype="F32", **changes):
    """Returns the configuration and the weights."""
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": BLOCKS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "vocab_size": VOCABULARY,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **changes,
    }
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    for block in (f"model.layers.{index}" for index in range(BLOCKS)):
        for name, rows in (("q", WIDTH), ("k", KV_HEADS * HEAD), ("v", KV_HEADS * HEAD), ("o", WIDTH)):
            shapes[f"{block}.self_attn.{name}_proj.weight"] = (rows, WIDTH)
            if config.get("attention_bias"):
                shapes[f"{block}.self_attn.{name}_proj.bias"] = (rows,)
        for name, shape in (("gate", (HIDDEN, WIDTH)), ("up", (HIDDEN, WIDTH)), ("down", (WIDTH, HIDDEN))):
            shapes[f"{block}.mlp.{name}_proj.weight"] = shape
        shapes |= {f"{block}.{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}

    rng, weights, header, data = np.random.default_rng(1), {}, {}, b""
    for name, shape in shapes.items():
        values = (("norm" in name) + 1.5 * rng.normal(size=shape) / shape[-1] ** 0.5).astype(np.float32)
        bits = values.view(np.uint32) >> 16  # exact in bfloat16, so that both types hold the same model
        weights[name] = (bits << 16).view(np.float32)
        raw = (bits.astype(np.uint16) if dtype == "BF16" else weights[name]).tobytes()
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    encoded = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    (folder / "config.json").write_text(json.dumps(config))
    train_tokenizer(tokenizer).save(str(folder / "tokenizer.json"))
    return config, weights


def next_logprobs(config, weights, tokens):
    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def heads(x, name):
        split = linear(x, name).reshape(len(tokens), -1, HEAD).swapaxes(0, 1)
        return split.repeat(HEADS // len(split), axis=0)

    def rotate(x):
        low, high = np.split(x, 2, axis=-1)
        return np.concatenate(
            (low * np.cos(angles) - high * np.sin(angles), high * np.cos(angles) + low * np.sin(angles)), -1
        )

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)

    angles = np.outer(range(len(tokens)), [_frequency(config, pair) for pair in range(HEAD // 2)])
    mask = np.triu(np.full((len(tokens), len(tokens)), -np.inf), 1)
    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for block in (f"model.layers.{index}" for index in range(BLOCKS)):
        h = norm(x, f"{block}.input_layernorm")
        q, k, v = (heads(h, f"{block}.self_attn.{name}_proj") for name in "qkv")
        attended = np.exp(log_softmax(rotate(q) @ rotate(k).swapaxes(1, 2) / HEAD**0.5 + mask)) @ v
        x = x + linear(attended.swapaxes(0, 1).reshape(len(tokens), -1), f"{block}.self_attn.o_proj")
        h = norm(x, f"{block}.post_attention_layernorm")
        gate = linear(h, f"{block}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{block}.mlp.up_proj"), f"{block}.mlp.down_proj")
    return log_softmax(
        linear(norm(x[-1], "model.norm"), "lm_head" if "lm_head.weight" in weights else "model.embed_tokens")
    )


def _frequency(config, pair):
    frequency, scaling = config["rope_theta"] ** (-2 * pair / HEAD), config.get("rope_scaling")
    if not scaling:
        return frequency
    if scaling["rope_type"] == "linear":
        return frequency / scaling["factor"]
    wavelength, original = 2 * np.pi / frequency, scaling["original_max_position_embeddings"]
    if wavelength < original / scaling["high_freq_factor"]:
        return frequency
    if wavelength > original / scaling["low_freq_factor"]:
        return frequency / scaling["factor"]
    blend = (original / wavelength - scaling["low_freq_factor"]) / (
        scaling["high_freq_factor"] - scaling["low_freq_factor"]
    )
    return (1 - blend) * frequency / scaling["factor"] + blend * frequency
