"""A reference to a model resolves to the right file, repository and quant."""

import pytest

from llmrun import ModelError
from llmrun.store.catalogue import catalogue
from llmrun.store.quants import CONVERTIBLE, best_quant, gguf_models, quant_of
from llmrun.store.references import Source, parse


@pytest.mark.parametrize(
    ("reference", "source"),
    [
        ("smollm2:360m", Source("HuggingFaceTB/SmolLM2-360M-Instruct", "Q8_0")),
        ("SmolLM2:1.7B", Source("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_K_M")),
        ("smollm2:135m:q4_0", Source("HuggingFaceTB/SmolLM2-135M-Instruct", "Q4_0")),
        ("owner/repo", Source("owner/repo", None)),
        ("hf.co/owner/repo:ud-q4_k_xl", Source("owner/repo", "UD-Q4_K_XL")),
    ],
)
def test_names(reference, source):
    assert parse(reference) == source


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("smolm2:135m", "Did you mean 'smollm2:135m'"),
        ("models/x.gguf", "no file"),
        ("./a/b", "no file"),
        ("x" * 999, "no model"),
    ],
)
def test_unknown_names(reference, message):
    with pytest.raises(ModelError, match=message):
        parse(reference)


def test_a_folder_means_its_one_model(tmp_path):
    (tmp_path / "m-Q8_0.gguf").touch()
    assert parse(tmp_path) == tmp_path / "m-Q8_0.gguf"
    (tmp_path / "m-Q4_0.gguf").touch()
    assert parse(f"{tmp_path}:Q4_0") == tmp_path / "m-Q4_0.gguf"
    with pytest.raises(ModelError, match=r"m-Q4_0\.gguf, m-Q8_0\.gguf"):
        parse(tmp_path)


def test_the_catalogue_is_usable_and_its_default_tested():
    assert catalogue().entries[catalogue().default].tested
    for name, entry in catalogue().entries.items():
        assert parse(name) == parse(f"{entry.repo}:{entry.quant}") and entry.quant in CONVERTIBLE


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("Llama-3.3-70B-Instruct-Q4_K_M.gguf", "Q4_K_M"),
        ("qwen2.5-7b-instruct-q5_k_m-00001-of-00002.gguf", "Q5_K_M"),
        ("mistral-7b.Q8_0.gguf", "Q8_0"),
        ("Qwen3-4B-UD-IQ2_XXS.gguf", "UD-IQ2_XXS"),
        ("BF16/model-00001-of-00002.gguf", "BF16"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("m-Q4_K_M_imat.gguf", "Q4_K_M"),
        ("model.gguf", "MODEL"),
    ],
)
def test_quants_in_file_names(name, quant):
    assert quant_of(name) == quant


def test_projectors_and_incomplete_quants_are_no_models():
    files = ["mmproj-F16.gguf", "m-Q4_K_M-00001-of-00002.gguf", "m-Imatrix-Q8_0.gguf", "imatrix.gguf", "README.md"]
    assert gguf_models(files) == {"Q8_0": ["m-Imatrix-Q8_0.gguf"]}


def test_the_best_quant():
    assert best_quant({"Q2_K": 2, "Q8_0": 8, "Q4_K_M": 4, "F16": 16}) == "Q4_K_M"
    assert best_quant({"IQ1_S": 1, "IQ3_M": 3, "F16": 16}) == "IQ3_M"
    assert best_quant({"F32": 32, "F16": 16}) == "F16"
