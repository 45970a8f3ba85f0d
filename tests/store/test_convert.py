"""A model converted from safetensors tokenizes and computes as the original does, or is refused."""

import json
import os
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import llmrun
from llmrun.store.fetch import fetch_model
from llmrun.store.records import records
from tests.support import safetensors_model

pytestmark = pytest.mark.slow

AWKWARD = [
    *("", " ", "  two  spaces  ", "\n\n \n\t\ttabs\r\n", "trailing   \n", "don't I'LL we'Re 'tis", "a\u00a0b\u2003c"),
    *(
        "1234567 3.14159 ½ ²³ ٣٤٥ Ⅷ",
        "x=12px;y  =  7",
        "naïve cafe\u0301 ſ İ ǅ",
        "한국어 日本語のテキスト 中文",
        "עברית العربية",
    ),
    *(
        "👩‍👩‍👧‍👦 🇳🇴 ❤️",
        "\x00\x01\x1b[0m\x7f\x85",
        "\ufeff\u200b\ufffd",
        "<s>hi</s> <s> x",
        "<|im_start|>user\n<|im_end|> <|im_",
    ),
    *("def f(x):\n    return x**2  # ok\n", "HTTPServer camelCase /usr/bin//\n", "!!!???...---" * 5, "a" * 500),
]


def mixtures():
    rng = random.Random(0)
    return ["".join(rng.choice(AWKWARD)[rng.randrange(6) :][:9] for _ in range(4)) for _ in range(300)]


def assert_same_tokens(model, tokenizer):
    for text in AWKWARD + mixtures():
        assert model.tokenize(text, add_special=True) == tokenizer.encode(text).ids, ascii(text)


@pytest.mark.skipif("LLMRUN_TEST_MODEL" in os.environ, reason="the test model was not converted here")
def test_smollm2s_tokens_equal_the_tokenizers_librarys(model, model_path, pulled_home, monkeypatch):
    monkeypatch.setenv("LLMRUN_HOME", str(pulled_home))
    (record,) = (record for record in records() if record.files == [str(model_path)])
    assert_same_tokens(
        model, Tokenizer.from_file(next(file for file in record.inputs if file.endswith("tokenizer.json")))
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "tekken", "sentencepiece", "metaspace"])
def test_each_kind_of_tokenizer_equals_the_tokenizers_library(tmp_path, kind):
    safetensors_model.write(tmp_path, kind)
    with llmrun.load(tmp_path) as model:
        assert_same_tokens(model, Tokenizer.from_file(str(tmp_path / "tokenizer.json")))
        assert model.detokenize(model.tokenize("naïve , isn't it 😀")) == "naïve , isn't it 😀"


LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "BF16", "tie_word_embeddings": True, "attention_bias": True},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ],
    ids=["plain", "bf16-tied-biased", "llama3-rope", "linear-rope"],
)
def test_the_converted_model_computes_what_the_original_does(tmp_path, changes):
    config, weights = safetensors_model.write(tmp_path, **changes)
    tokens = random.Random(0).choices(range(3, 1000), k=60)
    expected = safetensors_model.next_logprobs(config, weights, tokens)
    with llmrun.load(f"{tmp_path}:F32") as model:
        (step,) = model.complete(tokens, max_tokens=1, top_logprobs=20, ignore_eos=True).logprobs
    assert [each.logprob for each in step.top] == pytest.approx([expected[each.id] for each in step.top], abs=0.03)


def test_a_folder_is_converted_once_and_again_when_it_changes(tmp_path):
    safetensors_model.write(tmp_path)
    made = fetch_model(tmp_path).stat().st_mtime_ns
    assert fetch_model(tmp_path).stat().st_mtime_ns == made
    safetensors_model.write(tmp_path, rope_theta=9.0)
    assert fetch_model(tmp_path).stat().st_mtime_ns != made


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*GGUF.*convert_hf_to_gguf.py"),
        ({"tokenizer": "unknown"}, "no splitter"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"quantization_config": {}}, "already quantised"),
        ({"num_hidden_layers": 1}, "no tensor model.layers.1"),
        ({"hidden_size": None}, "incomplete"),
    ],
)
def test_what_cannot_be_converted_exactly_is_refused(tmp_path, changes, message):
    safetensors_model.write(tmp_path, **changes)
    with pytest.raises(llmrun.ModelError, match=message):
        fetch_model(tmp_path)


def test_cut_weights_are_named_and_leave_nothing_behind(tmp_path, home):
    safetensors_model.write(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 100_000)
    with pytest.raises(llmrun.ModelError, match=r"model\.safetensors is cut short"):
        fetch_model(tmp_path)
    assert {path.suffix for path in home.rglob(f"{tmp_path.name}*")} <= {".lock"}


def test_a_record_of_format_1_opens(tmp_path, monkeypatch, tiny_path):
    monkeypatch.setenv("LLMRUN_HOME", str(tmp_path))
    folder = tmp_path / "data" / "models"
    folder.mkdir(parents=True)
    record = {"source": "me/old", "quant": "Q8_0", "default": True, "files": [str(tiny_path)], "inputs": []}
    (folder / "old.json").write_text(json.dumps({"version": 1, "fingerprint": "", **record}))
    (folder / "damaged.json").write_text("{")
    assert fetch_model("me/old") == Path(tiny_path)
