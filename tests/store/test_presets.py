"""Presets name models with options, and a mistake in their file is reported with its line."""

import pytest

import llmrun
from llmrun.store.library import Library
from llmrun.system.paths import config_folder
from tests.support import tiny

START = '# context = "é"\n[presets.coder]\nmodel = "smollm2:135m"\naliases = [\n  "a",\n  "b",\n]\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "pined = true", "line 8: 'pined' is not a key of a preset. Did you mean 'pinned'"),
        (START + "[presets.coder.load]\nthreads = 1\n\ncontxt = 5", "line 11: 'contxt' .* Did you mean 'context'"),
        (START + "sampling.temprature = [\n1,\n]", "line 8: 'temprature' is not a sampling option"),
        (START + "sampling = { top_p = 7 }", "line 8: top_p must be a number from 0 to 1"),
        (START + "load = 5", "line 8: load must be a table"),
        (START + 'pinned = "yes"', "line 8: pinned must be true or false"),
        (START + '[presets.qwen3.5]\nmodel = "x"', "line 8: .*needs quotes"),
        (START + '[presets.b]\nmodel = "x"', "would be called 'b'"),
        (START + "[preset.other]", "line 8: 'preset' .* Did you mean 'presets'"),
        ('\ndefault = "codr"\n' + START, "line 2: 'codr' is not a preset. Did you mean 'coder'"),
        ("version = 2\n" + START, "line 1: .*upgrade llmrun"),
        ("version = '1'\n" + START, "line 1: .*the bare number"),
        (START + "pinned", "not valid TOML"),
    ],
)
def test_a_slip_is_named_with_its_line(tmp_path, text, message, newline):
    path = tmp_path / "presets.toml"
    path.write_text(text, encoding="utf-8-sig", newline=newline)
    with pytest.raises(llmrun.ArgumentError, match=message):
        Library(path)


@pytest.mark.slow
def test_the_usual_file_serves_load_and_plan_and_the_callers_options_win(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMRUN_HOME", str(tmp_path))
    config_folder().mkdir()
    tiny.write("llama", config_folder() / "beside.gguf")
    (config_folder() / "presets.toml").write_text(
        '[presets.mine]\nmodel = "beside.gguf"\nload.context = 512\nsampling = { max_tokens = 2, ignore_eos = true }'
    )
    with llmrun.load("mine", context=None) as model:
        assert (model.name, model.context, len(model.complete("Hi").tokens)) == ("mine", 512, 2)
    with llmrun.load(llmrun.plan("mine", context=256)) as model:
        assert (model.name, model.context, len(model.complete("Hi").tokens)) == ("mine", 256, 2)
