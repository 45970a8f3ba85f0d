import subprocess
import sys
import tomllib
from pathlib import Path

import llama_cpp
import pytest

import llmrun
from llmrun.toolchain.source import SHA256, VERSION
from tests.support.processes import run_cli

ROOT = Path(__file__).parent.parent


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_help_imports_nothing_heavy():
    loaded = modules_after("sys.argv[1:] = ['--help']; import llmrun.__main__")
    assert "typer" in loaded
    assert not loaded & {"llama_cpp", "numpy", "fastapi", "jinja2", "rich", "huggingface_hub"}


def test_the_users_process_loads_no_native_code(tiny_path):
    loaded = modules_after(f"import llmrun; llmrun.load({str(tiny_path)!r}).chat('hi', max_tokens=2)")
    assert "llmrun.runtime.model" in loaded
    assert not loaded & {"llama_cpp", "numpy", "huggingface_hub"}


@pytest.mark.parametrize("name", llmrun.__all__)
def test_public_names_resolve(name):
    assert getattr(llmrun, name).__name__ == name


def test_version():
    assert f"(llama-cpp-python {VERSION})" in run_cli("--version").stdout


def test_the_toolchain_builds_the_locked_source():
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    (locked,) = (package for package in packages if package["name"] == "llama-cpp-python")
    assert (locked["version"], locked["sdist"]["hash"]) == (VERSION, f"sha256:{SHA256}")
    assert llama_cpp.__version__ == VERSION
