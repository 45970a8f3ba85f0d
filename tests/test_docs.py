"""The docs' examples, run on small models and workers that stand for those that they name."""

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
from tests.support.processes import running_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These install, build, delete, need a particular machine, or are run with what they need by other tests.
ONLY_PARSED = re.compile(r"llmrun (setup|worker|pair|pull|rm|ps|unload)|attic|CUDA0|CMAKE_ARGS")
# For pages whose examples go on from a loaded model. They may await.
RUNNER = """
import ast, asyncio, sys
import llmrun
scope = {"llmrun": llmrun, "asyncio": asyncio}
for source in sys.argv[1:]:
    if "model." in source and "as model" not in source and "closed" in repr(scope.get("model", "closed")):
        scope["model"] = llmrun.load("smollm2:135m")
    if coroutine := eval(compile(source, source, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope):
        asyncio.run(coroutine)
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def shell_lines(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [re.sub(r"\s+# .*", "", line).replace("scripts/run", "llmrun") for line in lines]


@pytest.fixture
def stand_ins(own_home, tmp_path, monkeypatch, model_path, tiny_path, embedder_path, reranker_path):
    """Gives the docs' names to the tests' models. Only structured output needs one that can write."""
    models = {"smollm2:135m": model_path, "smollm2:360m": tiny_path, "smollm2:1.7b": tiny_path}
    models |= {"all-minilm": embedder_path, "ms-marco-minilm": reranker_path}
    presets = (f"[presets.'{name}']\nmodel = '{path}'\nload.context = 512\n" for name, path in models.items())
    (own_home / "config").mkdir(parents=True)
    (own_home / "config/presets.toml").write_text(
        "".join(f"{each}sampling.max_tokens = 48\nsampling.temperature = 0\n" for each in presets)
    )
    for name in ("big.gguf", "small.gguf"):
        (tmp_path / name).symlink_to(tiny_path)
    (tmp_path / "notes.txt").write_text("Some notes.")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LLMRUN_MAX_TOKENS", "8")


def with_workers(text, workers):
    a, b = (each.address for each in workers)
    text = text.replace('rpc="attic:50052"', f'rpc=["{a}", "{b}"]').replace(
        'rpc("10.0.0.2:50052")', f'rpc(["{a}", "{b}"])'
    )
    return re.sub(r"CUDA0|127\.0\.0\.1:50053", b, re.sub(r"(10\.0\.0\.2|127\.0\.0\.1):50052", a, text))


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, stand_ins, workers):
    sources = [with_workers(each, workers) for each in blocks(page, "python")]
    result = subprocess.run([sys.executable, "-c", RUNNER, *sources], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "sh")], ids=lambda page: page.name)
def test_commands_parse_and_run(page, stand_ins, workers):
    lines, group = shell_lines(page), commands()
    with contextlib.ExitStack() as servers:
        for line in lines:
            if match := re.search(r"(?:^|\" )llmrun (\w+)([^<>]*)", line):
                command, arguments = match[1], shlex.split(match[2])
                assert group.commands[command].make_context(command, list(arguments)).params
            if not (match or line.startswith("curl")) or (ONLY_PARSED.search(line) and "--print-unit" not in line):
                continue
            if match and command == "serve" and "--print-unit" not in line:
                servers.close()
                address = servers.enter_context(running_server(*arguments)).address
                continue
            line = (
                with_workers(line, workers) if match else f"{line.replace('127.0.0.1:8080', address)} --fail-with-body"
            )
            result = subprocess.run(line, shell=True, input="Hello", capture_output=True, text=True)
            assert result.returncode == 0, (line, result.stdout, result.stderr)


def test_the_option_reference_is_current():
    assert PATH.read_text(encoding="utf-8") == reference(), "Run scripts/reference.py."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (file, anchor)
