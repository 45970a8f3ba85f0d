"""Finding a model's draft head, or a small model that could draft for it."""

import pytest

from llmrun.config.heads import HeadKind
from llmrun.store import draft_models
from llmrun.store.gguf_header import read_header
from llmrun.store.heads import find_head, head_in_repository
from tests.support import tiny, tiny_heads

GB = 10**9


@pytest.mark.parametrize(
    ("others", "head"),
    [
        (["mtp-X-Q8_0.gguf", "mtp-X-Q4_K_M.gguf", "mtp-X-BF16.gguf"], "mtp-X-Q4_K_M.gguf"),
        (["MTP/X-Q8_0-MTP.gguf", "MTP/X-BF16-MTP.gguf", "mmproj-F16.gguf"], "MTP/X-Q8_0-MTP.gguf"),
        (["dflash-X-Q8_0.gguf", "eagle3-X-Q8_0.gguf"], "eagle3-X-Q8_0.gguf"),
        (["dflash-X-Q8_0.gguf", "X-assistant-Q8_0.gguf"], "X-assistant-Q8_0.gguf"),
        (["dspark-X-Q8_0.gguf", "dflash2-X-Q8_0.gguf", "mmproj-mtp-F16.gguf", "mtp-notes.md"], None),
        (["mtp-X-Q8_0-00001-of-00002.gguf"], None),
    ],
)
def test_a_repositorys_best_head_is_picked_by_name(others, head):
    sizes = {"X-Q4_K_M.gguf": 16 * GB, "X-Q8_0.gguf": 28 * GB} | dict.fromkeys(others, GB)
    assert head_in_repository(sizes, "X-Q4_K_M.gguf") == ([head] if head else [])


def test_a_whole_model_with_a_head_inside_is_no_head():
    assert head_in_repository({"X-Q4_K_M.gguf": 16 * GB, "X-MTP-Q4_K_M.gguf": 17 * GB}, "X-Q4_K_M.gguf") == []


@pytest.mark.parametrize(("model_folder", "head_folder"), [(".", "MTP"), ("Q4_K_M", "."), ("Q4_K_M", "MTP")])
def test_a_head_is_found_where_publishers_put_it(tmp_path, model_folder, head_folder):
    model = tiny_heads.write("mtp-beside", tmp_path / model_folder)
    (tmp_path / head_folder).mkdir(exist_ok=True)
    head = tiny_heads.head_path("mtp", model).rename(tmp_path / head_folder / "mtp-tiny.gguf")
    (model.parent / "mtp-cut-short.gguf").write_bytes(head.read_bytes()[:9000])
    found = find_head(read_header(model))
    assert (found.kind, found.path) == (HeadKind.MTP, head)


def test_only_a_much_smaller_model_with_the_same_tokens_may_draft(tmp_path, monkeypatch):
    monkeypatch.setattr(draft_models, "_LEAST_TARGET_BYTES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(tiny, "BLOCKS", 60)
        target = read_header(tiny.write("llama", tmp_path / "large.gguf"))
        patch.setattr(tiny, "BLOCKS", 20)
        tiny.write("llama", tmp_path / "middling.gguf")
    tiny.write("llama", tmp_path / "foreign.gguf", pair="zz")
    tiny.write("llama", tmp_path / "embedder.gguf", metadata={"llama.pooling_type": 3})
    assert draft_models.find_draft_model(target, [tmp_path]) is None
    small = tiny.write("llama", tmp_path / "small.gguf")
    assert draft_models.find_draft_model(target, [tmp_path]).path == small
