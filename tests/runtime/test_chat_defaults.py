"""Checks that a model's defaults for chats come from presets, keywords and flags, and last."""

import dataclasses
import pickle
import sys

import pytest

import llmrun
from llmrun import Model
from llmrun.cli.load_flags import load_keywords
from llmrun.cli.main import commands
from llmrun.config.load_options import load_options
from llmrun.runtime.local_model import LocalModel, render_chat
from llmrun.store.presets import read_presets
from tests.support import templates, tiny

ECHO = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ a }},{{ b }},{{ reasoning_effort }}"
THINKER = ECHO + "<think>{{ '</think>' if enable_thinking is false }}"
PRESETS = """
[presets.plain]
model = "plain.gguf"

[presets.thinker]
model = "thinker.gguf"
load.system = "Be brief."
load.reasoning_budget = 50
load.chat_template_kwargs = { a = 1, b = 2, enable_thinking = false }
"""
SMALL = {"context": 256, "threads": 1, "devices": []}


@pytest.fixture(scope="module")
def presets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.write("llama", folder / "plain.gguf", ECHO)
    tiny.write("llama", folder / "thinker.gguf", THINKER)
    (folder / "presets.toml").write_text(PRESETS)
    return folder / "presets.toml"


def test_a_request_wins_over_its_preset(presets):
    with llmrun.Pool(presets=presets) as pool:
        model = pool.get("thinker")
        assert render_chat(model, "Hi") == "Be brief.|Hi|1,2,<think></think>"
        own = render_chat(model, "Hi", system="Own.", reasoning="low", chat_template_kwargs={"a": 3})
        assert own == "Own.|Hi|3,2,low<think>"


def test_flags_win_over_a_preset_and_suit_a_model_that_cannot_reason(presets):
    flags = load_keywords(presets=presets, reasoning="on", chat_template_kwargs='{"b": 4}', system="")
    with llmrun.Pool(**flags) as pool:
        assert render_chat(pool.get("thinker"), "Hi") == "Hi|1,4,<think>"
        assert render_chat(pool.get("plain"), "Hi") == "Hi|,4,"


def test_defaults_outlast_a_reload(presets):
    with llmrun.load("thinker", presets=presets, **SMALL) as model:
        model.reload("plain")
        assert render_chat(model, "Hi") == "Be brief.|Hi|1,2,"


@pytest.mark.parametrize(("flags", "system"), [([], "Be brief."), (["--system", "Own."], "Own.")])
def test_chat_holds_the_system_prompt_where_it_can_be_removed(presets, monkeypatch, flags, system):
    def stop_with_prompts(model, question, system, **options):
        raise SystemExit((system, render_chat(model, question, **options)))

    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(LocalModel, "load", lambda _: "Not loaded")
    monkeypatch.setattr(Model, "stream", stop_with_prompts)
    arguments = ["chat", "thinker", "-p", "Hi", "--presets", str(presets), "--reasoning", "high", *flags]
    with pytest.raises(SystemExit) as stopped:
        commands().main(arguments, standalone_mode=False)
    assert stopped.value.code == (system, "Hi|1,2,high<think>")


def test_json_that_lost_its_quotes_names_the_shell():
    with pytest.raises(llmrun.ArgumentError, match=r"got '\{enable_thinking:false\}'.*PowerShell"):
        load_keywords(chat_template_kwargs="{enable_thinking:false}")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("load.reasonning = 'on'", "Did you mean 'reasoning'"),
        ("load.reasoning = 'very'", "preset 'a'.*must be one of on, off"),
        ("load.chat_template_kwargs = { today = 2024-07-26 }", "preset 'a'.*only what JSON can"),
    ],
)
def test_a_mistake_in_a_preset_is_refused(tmp_path, line, problem):
    (path := tmp_path / "presets.toml").write_text(f"[presets.a]\nmodel = 'm'\n{line}\n")
    with pytest.raises(llmrun.ArgumentError, match=problem):
        read_presets(path).presets["a"].options(None, {})


def test_the_variable_of_chats_system_prompt_reaches_no_server():
    variables = {
        name: next(each.envvar for each in commands().commands[name].params if each.name == "system")
        for name in ("chat", "serve")
    }
    assert variables == {"chat": "LLMRUN_SYSTEM", "serve": None}


@pytest.mark.parametrize(("text", "value"), [("true", "on"), ("0", "off"), ("auto", None), ("low", "low")])
def test_the_reasoning_flag_has_llama_servers_spellings(text, value):
    assert load_keywords(reasoning=text)["reasoning"] == value


def test_options_with_keywords_can_be_hashed_as_a_plan_needs():
    options = [load_options(None, {"chat_template_kwargs": {"a": [value]}}) for value in (1, 1, 2)]
    assert len(set(options)) == 2


FOR_TOOLS = "Own: " + templates.source()


@pytest.mark.parametrize(
    ("named", "is_used"),
    [
        ({"default": ECHO, "tool_use": FOR_TOOLS}, True),
        ({"tool_use": FOR_TOOLS}, True),
        ({"default": ECHO, "tool_use": FOR_TOOLS + "{% if %}"}, False),
        ({"default": ECHO, "tool_use": FOR_TOOLS + "{# directly-answer #}"}, False),
    ],
    ids=["both", "no default", "broken", "never answers"],
)
def test_a_request_with_tools_gets_the_ggufs_template_for_them(tmp_path, named, is_used):
    path = tiny.write("llama", tmp_path / "m.gguf", [{"name": key, "template": value} for key, value in named.items()])
    (file := tmp_path / "own.jinja").write_text(ECHO)
    with llmrun.Pool([path]) as pool, llmrun.Pool([path], chat_template_file=file) as overridden:
        prompt = render_chat(pool.get(), "Hi", tools=[{"name": "zq"}])
        assert "zq" in prompt and prompt.startswith("Own: Tools: ") == is_used
        assert render_chat(pool.get(), "Hi").startswith("Hi|" if "default" in named else "Own: <|turn|>")
        assert render_chat(overridden.get(), "Hi", tools=[{"name": "zq"}]).endswith("|Hi|,,")


def test_an_info_holds_only_plain_values(presets):
    with llmrun.Pool(presets=presets) as pool:
        info = pool.get("thinker").info()
    assert vars(info) == dataclasses.asdict(info) and pickle.loads(pickle.dumps(info)) == info
