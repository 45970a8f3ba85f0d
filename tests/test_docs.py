"""Runs the docs' examples, with small models and local workers in place of those that the examples name."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from reference import PATH, reference

from llmrun.cli.main import commands
from tests.support import tiny_vision
from tests.support.processes import running_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These install, build, delete, need a particular machine, or are run with what they need by other tests.
ONLY_PARSED = re.compile(r"llmrun (setup|worker|pair|pull|rm|ps|unload)|attic|CUDA0|CMAKE_ARGS")
# Runs a page's Python examples in one scope. An example may await, and may use a `model` that it doesn't load itself.
RUNNER = """
import ast, asyncio, sys
import llmrun
model_name, *sources = sys.argv[1:]
scope = {"llmrun": llmrun, "asyncio": asyncio}
for source in sources:
    needs_model = "model." in source and "as model" not in source
    has_model = "model" in scope and "closed" not in repr(scope["model"])
    if needs_model and not has_model:
        scope["model"] = llmrun.load(model_name)
    coroutine = eval(compile(source, source, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope)
    if coroutine:
        asyncio.run(coroutine)
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [each for each in PAGES if blocks(each, language)], ids=lambda page: page.name
    )


def shell_lines(page):
    """Returns the page's commands, one a line and without their comments."""
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [re.sub(r"\s+# .*", "", line).replace("scripts/run", "llmrun") for line in lines]


def anchors(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.fixture
def small_models(own_home, tmp_path, monkeypatch, model_path, tiny_path, embedder_path, reranker_path):
    """Gives the docs' names to the tests' models. Only smollm2:135m is a trained chat model."""
    models = {
        "smollm2:135m": model_path,
        "smollm2:360m": tiny_path,
        "smollm2:1.7b": tiny_path,
        "smolvlm:256m": tiny_vision.write("gemma3", tmp_path / "sees"),
        "all-minilm": embedder_path,
        "ms-marco-minilm": reranker_path,
    }
    settings = "load.context = 512\nsampling.max_tokens = 48\nsampling.temperature = 0\n"
    presets = "".join(f"[presets.'{name}']\nmodel = '{path}'\n{settings}" for name, path in models.items())
    (own_home / "config").mkdir(parents=True)
    (own_home / "config/presets.toml").write_text(presets)
    for name in ("big.gguf", "small.gguf"):
        (tmp_path / name).symlink_to(tiny_path)
    (tmp_path / "notes.txt").write_text("Some notes.")
    tiny_vision.picture(1).save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LLMRUN_MAX_TOKENS", "8")


def with_workers(text, workers):
    """Returns the example with the tests' two workers in place of its workers and its GPU."""
    first, second = (each.address for each in workers)
    text = text.replace('rpc="attic:50052"', f'rpc=["{first}", "{second}"]')
    text = text.replace('rpc("10.0.0.2:50052")', f'rpc(["{first}", "{second}"])')
    text = re.sub(r"(10\.0\.0\.2|127\.0\.0\.1):50052", first, text)
    return re.sub(r"CUDA0|127\.0\.0\.1:50053", second, text)


def run_command(line):
    result = subprocess.run(line, shell=True, input="Hello", capture_output=True, text=True)
    assert result.returncode == 0, (line, result.stdout, result.stderr)


@pages_with("python")
def test_python_examples_run(page, small_models, workers):
    sources = [with_workers(each, workers) for each in blocks(page, "python")]
    # Random weights wouldn't finish a JSON value or a tool call. For the other pages they do, and are quicker.
    model_name = "smollm2:135m" if page.name == "tools.md" else "smollm2:360m"
    result = subprocess.run([sys.executable, "-c", RUNNER, model_name, *sources], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pages_with("sh")
@pytest.mark.posix
def test_commands_parse_and_run(page, small_models, workers):
    """A page's `curl` lines go to the server that the page started last."""
    group = commands()
    address = None
    with contextlib.ExitStack() as servers:
        for line in shell_lines(page):
            if line.startswith("curl"):
                run_command(f"{line.replace('127.0.0.1:8080', address)} --fail-with-body")
                continue
            match = re.search(r"(?:^|\" )llmrun (\w+)([^<>]*)", line)
            if not match:
                continue
            command = match[1]
            arguments = shlex.split(match[2])
            assert group.commands[command].make_context(command, list(arguments)).params
            if "--print-unit" in line:
                run_command(line)
            elif ONLY_PARSED.search(line):
                continue
            elif command == "serve":
                servers.close()
                address = servers.enter_context(running_server(*arguments)).address
            else:
                run_command(with_workers(line, workers))


def test_the_option_reference_is_current():
    assert PATH.read_text(encoding="utf-8") == reference(), "Run scripts/reference.py."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)


def test_the_architecture_names_only_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`(\w+/(?:\w+/)*(?:\w+\.py)?)`", text)
    missing = [path for path in paths if not ((ROOT / path).exists() or (ROOT / "llmrun" / path).exists())]
    assert paths and missing == []
