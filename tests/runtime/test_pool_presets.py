"""Presets that differ only in defaults share a model, and a pool follows edits of their file."""

import os
import time

import pytest

import llmrun
from llmrun.runtime.pool_admin import presets_error
from llmrun.runtime.pool_models import PoolModels
from llmrun.store.library import Library
from tests.support import tiny
from tests.support.processes import is_gone, wait_until

PRESETS = """
[load]
context = 256
threads = 1
local = true

[sampling]
max_tokens = 2

[presets.a]
model = "m.gguf"
sampling.logit_bias = { 97 = 100 }

[presets.b]
model = "link.gguf"
pinned = true
load.system = "Be brief."
sampling = { max_tokens = 3, logit_bias = { 98 = 100 } }
"""


@pytest.fixture
def presets(tmp_path):
    os.link(tiny.write("llama", tmp_path / "first.gguf"), tmp_path / "other.gguf")
    for name in ("m.gguf", "link.gguf"):
        (tmp_path / name).symlink_to(tmp_path / "first.gguf")
    (tmp_path / "presets.toml").write_text(PRESETS)
    return tmp_path / "presets.toml"


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    os.utime(path, (time.time(), path.stat().st_mtime + 1))  # a file system's clock may be coarse


@pytest.mark.slow
@pytest.mark.posix
def test_one_engine_serves_both_until_an_edit_parts_them(presets):
    with llmrun.Pool(presets=presets, idle_unload=600) as pool:
        pool.preload()
        a, b = pool.get("a"), pool.get("b")
        assert (a.chat("Hi").text, b.chat("Hi").text, a.chat("Hi", max_tokens=1).text) == ("aa", "bbb", "a")
        assert b.count_tokens("Hi") == a.count_tokens("Hi", system="Be brief.") > a.count_tokens("Hi")
        pid = a.status()["pid"]
        rows = [(each["name"], each["loaded_as"], each["pid"], each["pinned"]) for each in pool.status()]
        assert rows == [("a", "b", pid, True), ("b", "b", pid, True)] and pool.get() is b

        edit(presets, "97 = 100", "99 = 100")
        assert (pool.get("a").chat("Hi").text, pool.get("a").status()["pid"]) == ("cc", pid)

        b.pause()
        open_reply = b.stream("Hi")
        edit(presets, "context = 256", "context = 512")
        assert pool.get("b") is not b and not is_gone(pid)
        b.resume()
        assert open_reply.reply().text == "bbb"
        wait_until(lambda: pool.ready and is_gone(pid))
        assert pool.get("a").context == 512
    assert is_gone(pid) and "closed" in repr(a)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[presets.a]", "[presets.a", "not valid TOML"),
        ("max_tokens = 2", "max_tokns = 2", "line 8: 'max_tokns'"),
        ("threads = 1", "threads = 0", "line 4: threads must be"),
        ('load.system = "Be brief."', "load.parallel = 0", "preset 'b': parallel must be"),
        ('"link.gguf"', '"lost.gguf"', "no file or folder lost.gguf"),
        ("[presets.a]", "[presets.c]", "was named at the start"),
        (
            "[sampling]",
            "[server]\napi_key = 12345\n[sampling]",
            r"line 8: api_key must be a string, or a list of strings\.$",
        ),
    ],
)
@pytest.mark.posix
def test_a_bad_edit_keeps_the_old_presets_and_says_why_once(presets, caplog, old, new, message):
    with llmrun.Pool("a", presets=presets) as pool:
        model = pool.get("b")
        edit(presets, old, new)
        assert pool.get("b") is model and pool.names() == ["a", "b"]
        with pytest.raises(ValueError, match=message):
            raise ValueError(presets_error(pool))
        assert caplog.text.count("The presets stay as they were") == 1
        edit(presets, new, f"{old} ")
        assert presets_error(pool) is None


@pytest.mark.posix
def test_presets_come_and_go_and_a_deleted_file_changes_nothing(presets):
    with llmrun.Pool(presets=presets) as pool:
        pool.get("a")
        edit(presets, "[presets.a]", "[presets.c]")
        assert sorted(pool.names()) == ["b", "c"]
        presets.unlink()
        assert sorted(pool.names()) == ["b", "c"] and "can't be read" in presets_error(pool)


@pytest.mark.posix
def test_the_callers_options_win_over_a_presets_and_those_over_the_files(presets):
    edit(presets, 'load.system = "Be brief."', "load.context = 512")
    library = Library(presets)
    plain, b = library.resolve(presets.with_name("other.gguf")), library.resolve("b")
    assert [plain.options(None, {}).context, b.options(None, {}).context] == [256, 512]
    assert (b.options(None, {"context": 1024}).context, b.options(None, {}).threads) == (1024, 1)
    assert (plain.settings, b.settings["max_tokens"]) == ({"max_tokens": 2}, 3)
    with llmrun.Pool(presets=presets, sampling={"max_tokens": 7}) as pool:
        assert pool.get("b").info()._spec.defaults.max_tokens == 7
        assert {each["loaded_as"] for each in (pool.get("a").status(), pool.get("b").status())} == {"a", "b"}


@pytest.mark.posix
def test_a_deleted_model_blocks_no_edit_and_an_edit_wins_over_a_request_that_it_overtakes(presets, monkeypatch):
    with llmrun.Pool(presets=presets, models_dir=presets.parent) as pool:
        pool.get("other")
        presets.with_name("other.gguf").unlink()
        prepare = PoolModels.prepare

        def overtaken(*arguments, **keywords):
            monkeypatch.setattr(PoolModels, "prepare", prepare)
            edit(presets, "max_tokens = 2", "max_tokens = 9")
            assert presets_error(pool) is None
            return prepare(*arguments, **keywords)

        monkeypatch.setattr(PoolModels, "prepare", overtaken)
        assert pool.get("a").info()._spec.defaults.max_tokens == 9
