"""A sound file that can't be run is refused with its cause, and is never called damaged."""

import re
import struct

import pytest

from llmrun import ModelError
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import ModelParams
from llmrun.native.model import NativeModel
from llmrun.runtime.header_checks import checked_header
from llmrun.store.gguf_header import read_header
from llmrun.store.ollama_layouts import ollama_layout
from llmrun.types.layout import Layout
from tests.support import sketch, tiny

BLOCK = "blk.0.attn_norm.weight"
GEMMA3 = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6}


def check(path, **params):
    return checked_header(path, LoadOptions(ModelParams(**params)))


def load(path):
    NativeModel(path, ModelParams(), Layout((), (), 0, ())).close()


def refusal(action, path):
    with pytest.raises(ModelError) as caught:
        action(path)
    message = str(caught.value).replace(str(path), "")
    assert not re.search("damaged|corrupt|again", message, re.IGNORECASE), message
    return message


def with_type(data, number):
    """Changes the type of the first tensor, which follows its name, its rank and its two dimensions."""
    at = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 2 * 8
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.replace(b"llama", b"zebra"), "architecture 'zebra'.* newer"),
        (lambda data: data.replace(b"gpt-2", b"gpt-9"), "pre-tokenizer 'gpt-9'.* newer"),
        (lambda data: data.replace(b"gpt2", b"gpt9"), "the tokenizer 'gpt9'.* newer"),
        (lambda data: with_type(data, 141), "tensor type, number 141.* newer"),
        (lambda data: with_type(data, 31), "tensor type, number 31.* dropped"),
        (lambda data: data.replace(b"blk.0.ffn_up", b"blk.0.ffn_xp"), "blk.0.ffn_up.* newer"),
    ],
)
def test_what_llama_cpp_does_not_know(tiny_path, tmp_path, change, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(change(tiny_path.read_bytes()))
    check(path)
    assert re.search(cause, refusal(load, path))


def test_only_a_file_that_is_cut_short_is_to_be_fetched_again(tiny_path, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(tiny_path.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"truncated.* fetch it again"):
        load(path)


@pytest.mark.parametrize(
    ("architecture", "tensors", "metadata", "kind"),
    [
        ("clip", ["v.blk.0.ln1.weight"], {}, "projector"),
        ("llama", ["blk.0.attn_v.weight.lora_a"], {"general.type": "adapter"}, "LoRA adapter"),
        ("", ["blk.0.attn_v.weight.in_sum2"], {"general.type": "imatrix"}, "importance matrix"),
        ("controlvector", ["direction.1"], {}, "control vector"),
        ("llama", [], {}, "vocabulary"),
        ("qwen4exp", ["per_layer_token_embd.weight"], {}, "per-layer embeddings"),
        ("eagle3", [BLOCK], {}, "drafter head"),
        ("dflash", [BLOCK], {}, "drafter head"),
        ("gemma4-assistant", [BLOCK], {}, "drafter head"),
        ("qwen35", ["token_embd.weight", "blk.64.nextn.enorm.weight"], {}, "drafter head"),
    ],
)
def test_what_is_no_model(tmp_path, architecture, tensors, metadata, kind):
    assert kind in refusal(check, sketch.write(tmp_path / "m.gguf", architecture, tensors, metadata))


@pytest.mark.parametrize(
    ("architecture", "tensors", "metadata", "repo"),
    [
        ("gptoss", [BLOCK], {}, "gpt-oss"),
        ("qwen25vl", [BLOCK], {}, "Qwen2.5-VL"),
        ("glm4moelite", [BLOCK], {}, "GLM-4.7-Flash"),
        ("gemma3", [BLOCK, "v.blk.0.attn_q.weight"], GEMMA3, "gemma-3-"),
        ("gemma3", [BLOCK], {}, "gemma-3-"),
        ("gemma3", [BLOCK, "dense.0.weight"], GEMMA3, "embeddinggemma"),
        ("gemma3n", {"token_embd.weight": 6, "per_layer_token_embd.weight": 4}, {}, "gemma-3n"),
        ("gemma4", [BLOCK, "a.blk.0.attn_q.weight"], {}, "gemma-4"),
        ("mistral3", [BLOCK, "mm.norm.weight"], {}, "Ministral"),
        ("qwen35", [BLOCK, "mtp.fc.weight"], {}, "Qwen3.5"),
        ("qwen35moe", ["blk.0.ssm_dt"], {}, "Qwen3.5"),
        ("nemotron_h_moe", ["blk.1.ffn_latent_in.weight"], {}, "Nemotron"),
        ("lfm2", ["output_norm.weight"], {}, "LFM2"),
        ("bert", [BLOCK], {"tokenizer.ggml.precompiled_charsmap": ["A", "B"]}, "snowflake"),
    ],
)
def test_a_layout_of_ollamas_names_a_repository(tmp_path, architecture, tensors, metadata, repo):
    message = refusal(check, sketch.write(tmp_path / "sha256-1", architecture, tensors, metadata))
    assert "Ollama's patches" in message and re.search(rf"\S+/\S*{repo}", message)


@pytest.mark.parametrize(
    ("architecture", "tensors", "metadata"),
    [
        ("gpt-oss", [BLOCK], {}),
        ("gemma3", [BLOCK], GEMMA3),
        ("gemma3n", {"token_embd.weight": 6, "per_layer_token_embd.weight": 6}, {}),
        ("gemma4", [BLOCK], {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.pre": "gemma4"}),
        ("qwen35", ["blk.0.ssm_dt.bias", "blk.64.nextn.enorm.weight"], {}),
        ("lfm2", ["token_embd_norm.weight"], {}),
        ("bert", [BLOCK], {"tokenizer.ggml.precompiled_charsmap": [1, 2]}),
    ],
)
def test_a_standard_gguf_of_the_same_family_is_not_marked(tmp_path, architecture, tensors, metadata):
    assert ollama_layout(check(sketch.write(tmp_path / "sha256-1", architecture, tensors, metadata))) is None


def test_vision_tensors_in_another_architecture_are_ollamas_only_in_its_store(tmp_path):
    blob, other = (sketch.write(tmp_path / name, "zebra", [BLOCK, "v.norm.weight"]) for name in ("sha256-1", "m.gguf"))
    assert "Ollama's patches" in refusal(check, blob)
    assert ollama_layout(read_header(other)) is None


def test_llama_cpp_still_refuses_a_model_with_vision_tensors_inside(tmp_path, monkeypatch):
    architecture, settings, (block,) = tiny.KINDS["sliding"]
    monkeypatch.setitem(tiny.KINDS, "fused", (architecture, settings, [block | {"xx_vision.weight": (8,)}]))
    path = tiny.write("fused", tmp_path / "m.gguf")
    path.write_bytes(re.sub(rb"blk\.(\d)\.xx_vision", rb"v.blk.\1.vision_", path.read_bytes()))
    assert not ollama_layout(read_header(path)).loads
    assert "wrong number of tensors" in refusal(load, path)


def test_a_blob_that_loads_but_is_misread_gets_a_warning_unless_an_override_mends_it(tmp_path, caplog):
    path = tiny.write("sliding", tmp_path / "m.gguf", metadata={"gemma3.rope.global.freq_base": 1e6})
    check(path, metadata_overrides=(("gemma3.rope.freq_base", 1e6),))
    assert not caplog.text
    check(path)
    assert "answers worse without Ollama's patches" in caplog.text
    load(path)
