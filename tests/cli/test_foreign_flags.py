"""A command line that was written for llama-server."""

import re
import shlex

import pytest

import llmrun
from llmrun.cli.foreign_flags import FILE_FLAGS, MODEL_FLAGS, rules
from llmrun.cli.load_flags import LOAD_PARAMETERS, load_keywords
from llmrun.cli.main import commands
from llmrun.cli.sampling_flags import SAMPLING_PARAMETERS, _settings
from llmrun.config.load_options import load_options
from llmrun.runtime.gpu_layers import without_idle_gpu_layers
from tests.support.processes import run_cli
from tests.support.templates import llama_cpp_source

GROUP = commands()
OWN = {flag for option in GROUP.commands["serve"].params for flag in option.opts} | {"-h", "--help"}


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setattr("llmrun.cli.load_flags.show_log", lambda verbose: None)


def parsed(line):
    """Returns what a line gives its command, less what is left out."""
    name, *arguments = shlex.split(line)
    values = GROUP.commands[name].make_context(name, arguments, GROUP.make_context("llmrun", [name])).params
    values = {name: None if value in ((), []) else value for name, value in values.items()}  # as typer passes them
    given = load_keywords(**{name: values.pop(name) for name in LOAD_PARAMETERS})
    if name != "plan":
        given |= _settings(**{name: values.pop(name) for name in SAMPLING_PARAMETERS})
    given |= {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    return {name: value for name, value in given.items() if value is not None and value is not False}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "serve -hf me/repo:Q8_0 --jinja -ngl 99 --temp 0.6 --top-k 20 --no-mmap",
            {"models": ("me/repo:Q8_0",), "gpu_layers": 99, "temperature": 0.6, "top_k": 20, "load_mode": "none"},
        ),
        ("serve --hf-repo me/repo --hf-file sub/m-q4_k_m.gguf -cb", {"models": ("me/repo:m-q4_k_m",)}),
        (
            "serve --model=m.gguf --top_p 0.9 --min_p=0 --n-predict -1 --dry_multiplier 0.5 -s -1",
            {"models": ("m.gguf",), "top_p": 0.9, "min_p": 0, "dry_multiplier": 0.5, "seed": -1},
        ),
        ("chat 'Say -m' -m m.gguf -sys -hf", {"model": "m.gguf", "words": ("Say -m",), "system": "-hf"}),
        ("chat -- m.gguf --jinja", {"model": "m.gguf", "words": ("--jinja",)}),
        ("serve -fa -c4096 --mlock", {"flash_attention": "on", "context": 4096, "load_mode": "mmap+mlock"}),
        ("serve --no-mmap --mlock -fa off", {"flash_attention": "off", "load_mode": "mlock"}),
        ("serve --spec-type draft-mtp --spec-draft-n-max 2 --reasoning-format auto", {"draft_tokens": 2}),
        ("serve --spec-type none --reasoning-effort low --fit on", {"spec": "off", "reasoning": "low"}),
        (
            "serve --override-kv a.b=int:3,c=str:x,y=z --override-kv d=bool:false",
            {"metadata_overrides": [("a.b", 3), ("c", "x,y=z"), ("d", False)]},
        ),
        ("serve --embedding --pooling last -ub 8192", {"pooling": "last", "ubatch_size": 8192}),
        ("chat -m m.gguf -no-cnv --reranking", {"model": "m.gguf", "pooling": "rank"}),
        ("plan -m m.gguf --port 80 --temp 1 --typical 0.5 --jinja -c 8", {"model": "m.gguf", "context": 8}),
    ],
)
def test_a_cards_line_is_honoured_in_silence(line, expected, capsys):
    assert parsed(line) == expected
    assert capsys.readouterr().err == ""


def test_a_flag_that_changes_no_reply_is_ignored_with_a_note(capsys):
    assert parsed("serve -ngld 99 --cache-reuse 256 -to 600 --color auto -co") == {}
    assert re.findall(r"(?m)^(\S+) is ignored: .+", capsys.readouterr().err) == [
        "-ngld",
        "--cache-reuse",
        "-to",
        "--color",
        "-co",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve -nkvo --mirostat 2", r"-nkvo\. .* -ctk q8_0.*\n.* --mirostat 2\. .* lacks that sampler"),
        ("serve --reasoning-format none", "read `reasoning_content`"),
        ("serve --api-key-file=keys", "Set LLMRUN_API_KEY"),
        ("serve -hf", "-hf needs a value"),
        ("serve --jinja=false", "takes no value"),
        ("serve -hff m.gguf", "Give that with -hf"),
        ("serve --override-kv a=3", "Write it like"),
        ("serve --no-mmap -lm dio", "Leave out --no-mmap"),
        ("chat --port 8080", "--port is for `llmrun serve`"),
    ],
)
def test_any_other_gets_a_line_on_what_to_do(line, message):
    with pytest.raises(llmrun.ArgumentError, match=message):
        parsed(line)


def test_every_flag_in_llama_servers_source_is_known():
    source = (llama_cpp_source() / "common/arg.cpp").read_text(encoding="utf-8")
    checked = 0
    for entry in source.split("add_opt(common_arg(")[1:]:
        examples = re.search(r"set_examples\(\s*\{(.*?)\}", entry, re.DOTALL)
        is_excluded = re.search(r"set_excludes\(\{[^}]*LLAMA_EXAMPLE_SERVER", entry)
        if is_excluded or (examples and not re.search("SERVER|COMMON", examples[1])):
            continue
        spellings = re.match(r"(\s*(//.*\s*)?\{[^}]*\},)+", entry)[0]
        takes_value = not re.search(r"\]\(common_params &\s*\w*(, bool\s*\w*)?\)", entry)
        for flag in set(re.findall(r'"(-[^"]+)"', spellings)) - {*OWN, *MODEL_FLAGS, *FILE_FLAGS}:
            rule = rules()[flag]
            assert ("refused" in rule and "when" not in rule) or rule.get("values", 0) == takes_value, flag
            checked += 1
    assert checked > 300


def test_no_rule_hides_behind_a_flag_of_our_own_or_names_one_that_we_lack():
    assert not OWN & rules().keys()
    for flag, rule in rules().items():
        for replacement in (rule.get("becomes"), *rule.get("when", {}).values()):
            assert not replacement or replacement[0] in OWN, flag


@pytest.mark.parametrize(
    ("keywords", "left", "warns"),
    [
        ({"gpu_layers": 99}, None, True),
        ({"gpu_layers": -1, "devices": []}, -1, True),
        ({"gpu_layers": 0}, 0, False),
        ({"gpu_layers": 99, "rpc": "127.0.0.1:1"}, 99, False),
        ({"gpu_layers": 99, "devices": ["attic"]}, 99, False),
    ],
)
def test_gpu_layers_without_a_gpu_are_a_warning(keywords, left, warns, caplog):
    assert without_idle_gpu_layers(load_options(None, keywords)).params.gpu_layers == left
    assert ("there is no GPU" in caplog.text) == warns


def test_a_key_stays_out_of_a_units_command_in_either_spelling():
    unit = run_cli("serve", "--api_key", "hunter2", "--print_unit=systemd").stdout
    assert re.search(r'(?m)^ExecStart=.* "serve"$', unit) and "LLMRUN_API_KEY=hunter2" in unit
