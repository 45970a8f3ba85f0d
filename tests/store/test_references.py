"""A reference to a model resolves to the right file, repository and quant."""

import pytest

from llmrun import ModelError
from llmrun.store.catalogue import catalogue
from llmrun.store.quants import CONVERTIBLE, quant_of
from llmrun.store.records import Record
from llmrun.store.references import Source, name_of, parse


@pytest.mark.parametrize(
    ("reference", "source"),
    [
        ("smollm2:360m", Source("HuggingFaceTB/SmolLM2-360M-Instruct", "Q8_0")),
        ("SmolLM2:1.7B", Source("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_K_M")),
        ("smollm2:135m:q4_0", Source("HuggingFaceTB/SmolLM2-135M-Instruct", "Q4_0")),
        ("qwen3.5:9b:mtp-q4_k_m", Source("unsloth/Qwen3.5-9B-GGUF", "MTP-Q4_K_M")),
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
        ("all-minilm:l6-v2-fp16", "no model"),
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


def test_a_folder_takes_the_tag_of_a_variant(tmp_path):
    for name in ("m-Q8_0.gguf", "m-MTP-Q8_0.gguf"):
        (tmp_path / name).write_bytes(b"weights")
    assert [parse(f"{tmp_path}:{tag}").name for tag in ("Q8_0", "MTP-Q8_0")] == ["m-Q8_0.gguf", "m-MTP-Q8_0.gguf"]


def test_a_folder_means_its_model_and_none_of_the_companions(tmp_path):
    shards = [f"UD-Q4_K_XL/m-UD-Q4_K_XL-0000{number}-of-00002.gguf" for number in (1, 2)]
    for name in (*shards, "mmproj-F16.gguf", "m-dspark-Q4_K_XL.gguf", "MTP/m-Q8_0-MTP.gguf", "._m-Q8_0.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert parse(tmp_path) == parse(f"{tmp_path}:Q4_K_XL") == tmp_path / shards[0]
    with pytest.raises(ModelError, match="one of the models"):
        parse(f"{tmp_path}:Q8_0")


def test_a_catalogue_name_stays_with_the_variant_that_it_found(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMRUN_HOME", str(tmp_path))
    repo = catalogue().entries["qwen3.5:35b"].repo
    variant = Record(repo, "UD-Q4_K_M", default=True, files=[], inputs=[], aliases=["Q4_K_M"])
    variant.save()
    assert name_of(variant) == "qwen3.5:35b"
    exact = Record(repo, "Q4_K_M", default=False, files=[], inputs=[])
    exact.save()
    assert (name_of(exact), name_of(variant)) == ("qwen3.5:35b", variant.reference)


def test_the_catalogue_is_usable_and_its_default_tested():
    assert catalogue().entries[catalogue().default].tested
    for name, entry in catalogue().entries.items():
        assert parse(name) == parse(f"{entry.repo}:{entry.quant}")
        assert entry.repo.endswith("-GGUF") or entry.quant in CONVERTIBLE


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
