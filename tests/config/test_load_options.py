"""One declaration gives a load option its flags, variable, keyword, preset key, check and row in the reference."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import llmrun
from llmrun.config.load_options import OPTIONS, PATH_OPTION_NAMES, load_options
from llmrun.store.presets import read_presets

ROOT = Path(__file__).parents[2]

FIRST_FIELD = "    params: ModelParams\n"
DECLARATION = """\
    new_limit: int = option(
        Flag("-nl", "--new-limit", type=int, parse=abs, help="A limit for the tests."),
        default=3,
        check=partial(checks.integer, low=1, high=9),
        group=Group.IDLE,
    )
"""

# Runs the command line, with a `probe` command that takes the load flags and prints what a load would get.
PROBE = """
from llmrun.cli.load_flags import with_load_flags
from llmrun.cli.main import app, main
from llmrun.store.library import Library

@app.command()
@with_load_flags
def probe(keywords: dict, model: str = "any") -> None:
    library = Library(keywords.pop("presets"), keywords.pop("models_dir"))
    print(library.resolve(model).options(None, keywords).new_limit)

main()
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """Returns a function that runs Python in a copy of llmrun whose only change is the new declaration."""
    root = tmp_path_factory.mktemp("extended")
    for folder in ("llmrun", "models"):
        shutil.copytree(ROOT / folder, root / folder)
    for folder in ("docs", "scripts"):
        (root / folder).mkdir()
    shutil.copy(ROOT / "scripts/reference.py", root / "scripts")
    module = root / "llmrun/config/load_options.py"
    before, after = module.read_text(encoding="utf-8").split(FIRST_FIELD)
    module.write_text(before + FIRST_FIELD + DECLARATION + after, encoding="utf-8")

    def python(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": str(root), **variables}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=120)

    python.root = root
    return python


@pytest.mark.slow
def test_a_new_declaration_gives_flags_a_variable_and_a_preset_key(extended, tmp_path):
    presets = tmp_path / "presets.toml"
    presets.write_text('[presets.plain]\nmodel = "a.gguf"\n[presets.set]\nmodel = "a.gguf"\nload.new_limit = 4\n')

    def value(preset, *flags, **variables):
        result = extended("-c", PROBE, "probe", "--presets", presets, "--model", preset, *flags, **variables)
        assert result.returncode == 0, result.stderr
        return int(result.stdout)

    assert value("plain") == 3
    assert value("set") == 4
    assert value("set", LLMRUN_NEW_LIMIT="5") == 5
    assert value("set", "--new-limit", 6, LLMRUN_NEW_LIMIT="5") == 6
    assert value("set", "-nl", -7) == 7  # through `parse`


def test_a_new_declaration_gives_a_keyword_that_reaches_the_planner(extended, tiny_path):
    script = "import llmrun, sys; print(llmrun.plan(sys.argv[1], local=True, new_limit=8).recipe.options.new_limit)"
    result = extended("-c", script, tiny_path)
    assert result.stdout == "8\n", result.stderr


@pytest.mark.parametrize("command", [["chat", "-p", "hi"], ["plan"], ["serve", "--print-unit", "systemd"]], ids=str)
def test_a_new_declaration_gives_each_command_its_help_and_check(extended, tiny_path, command):
    shown = " ".join(extended("-m", "llmrun", *command, "--help").stdout.split())
    assert "-nl, --new-limit N A limit for the tests. $LLMRUN_NEW_LIMIT" in shown
    refused = extended("-m", "llmrun", *command, tiny_path, "-nl", 10)
    assert refused.returncode == 2
    assert "new_limit must be a whole number from 1 to 9, not 10." in refused.stderr


def test_a_new_declaration_gives_a_row_in_the_reference(extended):
    result = extended("scripts/reference.py")
    assert result.returncode == 0, result.stderr
    page = (extended.root / "docs/options.md").read_text(encoding="utf-8")
    row = "| `-nl, --new-limit N` | `LLMRUN_NEW_LIMIT` | `new_limit` | A limit for the tests. |\n"
    assert row in page.partition("### Idle models")[2].partition("###")[0]


def test_without_the_declaration_the_keyword_is_unknown():
    with pytest.raises(llmrun.ArgumentError, match="'new_limit' is not a load option"):
        load_options(None, {"new_limit": 8})


def test_every_option_is_described_and_no_two_flags_collide():
    assert all(option.flags or option.help for option in OPTIONS.values())
    flags = [(name, flag) for name, option in OPTIONS.items() for flag in option.flags]
    spellings = [spelling for _, flag in flags for spelling in flag.names]
    assert len(set(spellings)) == len(spellings)
    assert len({flag.dest or name for name, flag in flags}) == len(flags)


def test_a_presets_paths_start_from_its_folder_for_every_option_that_takes_one(tmp_path):
    (tmp_path / "beside").touch()
    lines = ["[presets.a]", 'model = "a.gguf"', *(f'load.{name} = "beside"' for name in OPTIONS)]
    (tmp_path / "presets.toml").write_text("\n".join(lines))
    presets = read_presets(tmp_path / "presets.toml").presets
    assert [name for name, value in presets["a"].load.items() if value == tmp_path / "beside"] == PATH_OPTION_NAMES


def test_config_does_not_import_typer():
    script = "import sys, llmrun.config.context_params, llmrun.config.sampling_params; print('typer' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
