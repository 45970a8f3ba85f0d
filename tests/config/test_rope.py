"""Checks the RoPE and MoE cache options against described models."""

from types import SimpleNamespace

import pytest

from llmrun import ArgumentError
from llmrun.config.load_options import load_options, without_model_options
from llmrun.config.model_settings import check_options_suit, settings_of, trained_context_of
from llmrun.config.rope import notes_on_rope
from llmrun.planning.search.llama_server_flags import llama_server_flags
from llmrun.types.devices import Device
from llmrun.types.layout import resolve


def header(context, tensors=(), **scaling):
    metadata = {f"m.rope.scaling.{key}": value for key, value in scaling.items()}
    metadata |= {"general.architecture": "m", "m.context_length": context}
    return SimpleNamespace(metadata=metadata, tensor_names=tensors)


def options(**keywords):
    return load_options(None, keywords)


QWEN = header(40960)
GEMMA = header(131072, type="linear", factor=8.0)
GPT_OSS = header(131072, type="yarn", factor=32.0, original_context_length=4096)
UNSCALED = header(8192, type="none")


@pytest.mark.parametrize(
    ("model", "keywords", "context"),
    [
        (QWEN, {}, 40960),
        (QWEN, {"context": 65536}, 40960),
        (QWEN, {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 32768}, 131072),
        (QWEN, {"rope_scaling": "yarn", "rope_freq_scale": 0.5}, 81920),
        (QWEN, {"rope_scaling": "yarn"}, 40960),
        (QWEN, {"rope_scale": 3}, 122880),
        (QWEN, {"rope_scale": 0.5}, 40960),
        (QWEN, {"rope_scale": 10_000}, 2**24),
        (QWEN, {"rope_freq_base": 4e6, "context": 65536}, 65536),
        (QWEN, {"rope_freq_base": 0, "rope_freq_scale": 0.0, "yarn_ext_factor": -1, "context": 65536}, 40960),
        (QWEN, {"metadata_overrides": {"m.context_length": 50000}}, 50000),
        (GEMMA, {"rope_scale": 8}, 131072),
        (GEMMA, {"rope_scale": 16}, 262144),
        (GPT_OSS, {}, 131072),
        (GPT_OSS, {"rope_scale": 64}, 262144),
        (GPT_OSS, {"rope_scale": 4}, 16384),
        (GPT_OSS, {"rope_scaling": "none"}, 131072),
        (UNSCALED, {"rope_scale": 2}, 8192),
        (UNSCALED, {"rope_scale": 2, "rope_scaling": "linear"}, 16384),
        (header(0), {"rope_scale": 2, "rope_freq_base": 100, "context": 512}, 0),
    ],
)
def test_the_trained_context_under_scaling(model, keywords, context):
    assert trained_context_of(options(**keywords), model) == context


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"rope_scaling": "longrope"}, "none, linear, yarn"),
        ({"rope_scale": 0}, "rope_scale must be a number"),
        ({"rope_freq_base": float("nan")}, "rope_freq_base must be a number"),
        ({"rope_freq_scale": False}, "rope_freq_scale must be a number"),
        ({"yarn_beta_fast": 0}, "yarn_beta_fast must be a number"),
        ({"rope_scale": 4, "rope_freq_scale": 0.5}, "disagree"),
        ({"rope_scale": 4, "rope_scaling": "none"}, "no effect"),
        ({"moe_cache_mib": -1}, "moe_cache_mib must be a whole number"),
        ({"moe_cache_mib": 64, "split_mode": "tensor"}, "split mode 'tensor'"),
        ({"moe_cache_mib": 64}, "no experts"),
        ({"rope_scale": 2}, "table of positions.*rope_scale"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keywords, words):
    with pytest.raises(ArgumentError, match=words):
        check_options_suit(options(**keywords), header(1024, tensors=("position_embd.weight",)))


@pytest.mark.parametrize(
    ("model", "keywords", "words"),
    [
        (QWEN, {"rope_scale": 4, "yarn_orig_ctx": 32768}, "--yarn-orig-ctx has no effect"),
        (QWEN, {"rope_scaling": "yarn"}, "without --rope-scale"),
        (GPT_OSS, {"yarn_attn_factor": 1.2}, "--yarn-attn-factor has no effect"),
        (UNSCALED, {"rope_scale": 2}, "without --rope-scaling"),
        (GPT_OSS, {"yarn_attn_factor": 1.2, "yarn_ext_factor": 0}, None),
        (GPT_OSS, {"rope_scale": 2}, "replaces the model's own of 32"),
        (GEMMA, {"rope_scale": 16}, None),
        (GPT_OSS, {"yarn_beta_fast": 16}, None),
        (header(8192, type="yarn"), {}, None),
    ],
)
def test_an_option_that_llama_cpp_ignores_gets_a_note(model, keywords, words):
    given = options(**keywords)
    notes = notes_on_rope(given, settings_of(given, model))
    assert [words in note for note in notes] == ([True] if words else [])


def test_the_moe_cache_has_the_experts_pinned_unless_told_otherwise():
    assert options(moe_cache_mib=64).params.load_mode == "none"
    assert options(moe_cache_mib=64, load_mode="mmap").params.load_mode == "mmap"
    assert options(moe_cache_mib=0).params.load_mode == "auto"


def test_another_model_inherits_neither_scaling_nor_the_cache():
    given = options(rope_scaling="yarn", rope_scale=4, moe_cache_mib=64, load_mode="mmap", threads=3)
    assert without_model_options(given) == options(load_mode="mmap", threads=3)


def test_llama_servers_flags_have_the_options():
    def flags(**keywords):
        devices = [Device("CUDA0", "gpu", "", 1, 1), Device("CPU", "cpu", "", 1, 1, default=False)]
        given = options(context=4096, **keywords)
        return " ".join(llama_server_flags(given, resolve(given.params, devices), devices))

    scaled = flags(rope_scaling="yarn", rope_scale=4, yarn_orig_ctx=32768, yarn_ext_factor=0)
    assert "--rope-scaling yarn --rope-scale 4.0 --yarn-orig-ctx 32768 --yarn-ext-factor 0.0" in scaled
    assert "--moe-cache-mib 64 --load-mode none" in flags(moe_cache_mib=64, cpu_experts=True)
    assert "--moe-cache-mib" not in flags(moe_cache_mib=64)
