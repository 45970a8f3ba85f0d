"""A model's projector is found wherever publishers and other programs put it, and another model's is not."""

import json
import shutil
from dataclasses import replace

import pytest

from llmrun.store.gguf_header import read_header
from llmrun.store.library import Library
from llmrun.store.projector_headers import why_unsuitable
from llmrun.store.projectors import find_projector, projector_in_repository
from tests.support import tiny, tiny_vision


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.write("gemma3", tmp_path_factory.mktemp("sees"))


def lay_out(folder, model, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tiny_vision.projector_path(model) if "mmproj" in name else model, folder / name)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["X-Q4_K_M.gguf", "mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["X-BF16.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-BF16.gguf"),
        (["X.Q4_0.gguf", "X.mmproj-f16.gguf", "X.mmproj-Q8_0.gguf", "._X.mmproj-Q8_0.gguf"], "X.mmproj-Q8_0.gguf"),
        (["Q8_0/X-Q8_0.gguf", "mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["Q8_0/X-Q8_0.gguf", "mmproj-F16.gguf", "Q8_0/mmproj-F32.gguf"], "Q8_0/mmproj-F32.gguf"),
        (["X-Q4_0.gguf", "mmproj/F16.gguf"], "mmproj/F16.gguf"),
        (["X-Q4_0.gguf", "Y-Q4_0.gguf", "mmproj-Q8_0.gguf", "mmproj-X-F32.gguf"], "mmproj-X-F32.gguf"),
        (["X-Q4_0.gguf", "Y-Q4_0.gguf", "mmproj-Y-F16.gguf"], None),
        (["X.i1-Q4_0.gguf", "X.Q8_0.gguf", "X.mmproj-f16.gguf"], "X.mmproj-f16.gguf"),
        (["X-Q4_0.gguf", "mtp.gguf", "Q8_0.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["X/X-Q4_0.gguf", "Y/Y-Q4_0.gguf", "Y/mmproj-F16.gguf"], None),
        (["X-Q4_0.gguf"], None),
    ],
)
def test_the_same_projector_is_chosen_on_disk_and_in_a_repository(names, expected, model, tmp_path):
    assert projector_in_repository(dict.fromkeys(names, 1), names[0]) == ([expected] if expected else [])
    lay_out(tmp_path, model, names)
    projector = find_projector(read_header(tmp_path / names[0])).projector
    assert (projector and projector.path) == (expected and tmp_path / expected)
    assert not any("mmproj" in str(each.path.relative_to(tmp_path)) for each in listed_in(tmp_path))


def listed_in(folder):
    return [each for each in Library(models_dir=folder).on_disk() if each.origin == "--models-dir"]


@pytest.mark.parametrize(
    ("kind", "width", "reason"),
    [
        ("gemma3", 96, "width 96, and X.gguf has width 64"),
        ("qwen35", 64, "type qwen3vl_merger, and X.gguf is a gemma3"),
    ],
)
def test_one_that_does_not_suit_the_model_is_named_with_the_reason(kind, width, reason, model, tmp_path):
    header = read_header(shutil.copy(model, tmp_path / "X.gguf"))
    tiny_vision.write_projector(kind, tmp_path / "mmproj-F16.gguf", width)
    projector, why_none = find_projector(header)
    assert not projector and why_none.startswith("mmproj-F16.gguf is a projector") and reason in why_none
    tiny_vision.write_projector("gemma3", tmp_path / "mmproj-F32.gguf", tiny.WIDTH)
    assert find_projector(header).projector.path.name == "mmproj-F32.gguf"


def test_ollamas_manifest_names_it(model, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    shutil.copy(model, tmp_path / "blobs/sha256-aa")
    shutil.copy(tiny_vision.projector_path(model), tmp_path / "blobs/sha256-bb")
    kinds = {"model": "aa", "projector": "bb"}
    layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{v}"} for k, v in kinds.items()]
    manifest = tmp_path / "manifests/registry.ollama.ai/library/owl/latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": layers}))
    assert find_projector(read_header(Library().resolve("owl").model)).projector.path.name == "sha256-bb"


def test_qwen3_vls_projector_does_not_suit_a_qwen35_of_its_width(tmp_path):
    path = tiny_vision.write("qwen35", tmp_path)
    own = read_header(tiny_vision.projector_path(path))
    deep = replace(own, tensor_bytes=own.tensor_bytes | {"v.deepstack.5.fc1.weight": 4, "v.deepstack.5.fc2.weight": 4})
    assert why_unsuitable(own, read_header(path)) is None
    assert "1 DeepStack layers" in why_unsuitable(deep, read_header(path))
