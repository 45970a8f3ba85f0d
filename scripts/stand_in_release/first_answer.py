"""Installs llmrun as a new user would, with no compiler and empty caches, and times the way to the first answer."""

import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from setup_venv import ROOT

from llmrun.errors import Error
from llmrun.toolchain.tools import ensure_uv
from stand_in_release.build import release_folder, table_pinned_to

WAYS = ("clone", "wheel", "git")
MODEL = "smollm2:135m"

_PROGRAMS = ("sh", "basename", "dirname", "realpath", "sed", "uname", "git")  # all that is on the path, beside Python
_WITHOUT_COMPILING = "--config-settings-package=llama-cpp-python:wheel.cmake=false"
_QUESTION = ("-p", "What is the capital of France?", "-n", "16", "--temp", "0")


@dataclass(frozen=True)
class Installed:
    """An installation in a scratch folder, with the variables that keep it there."""

    python: Path
    llmrun: Path
    variables: dict[str, str]
    seconds: float  # until the first answer
    answer: str


def install_and_ask(way: str, scratch: Path, mirror_url: str) -> Installed:
    """Installs the committed llmrun in that way, pinned to the stand-ins, and asks MODEL a question."""
    clone = _pinned_clone(scratch)
    variables = _new_users_variables(scratch, mirror_url)
    uv = ensure_uv()
    if way == "wheel":
        subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", scratch / "dist"], cwd=clone, check=True)
    started = time.perf_counter()
    if way == "clone":
        llmrun = clone / "scripts" / "run"
        python = clone / ".venv" / "bin" / "python"
    else:
        package = next(scratch.glob("dist/*.whl")) if way == "wheel" else f"git+{clone.as_uri()}"
        subprocess.run([uv, "tool", "install", "--quiet", _WITHOUT_COMPILING, package], env=variables, check=True)
        llmrun = scratch / "bin" / "llmrun"
        python = scratch / "tools" / "llmrun" / "bin" / "python"
    answer = _ask(llmrun, variables)
    return Installed(python, llmrun, variables, time.perf_counter() - started, answer)


def ask_over_a_worker(installed: Installed) -> str:
    """Returns the answer with half of the model on a worker of the same installation."""
    command = [str(installed.llmrun), "worker", "--plain", "--listen", "127.0.0.1:0", "--threads", "1"]
    with subprocess.Popen(command, env=installed.variables, stderr=subprocess.PIPE, text=True) as worker:
        try:
            lines = (re.search(r"Listening on ([\d.:]+)", line) for line in worker.stderr or ())
            if not (listening := next(filter(None, lines), None)):
                raise Error("The worker ended before it listened.")
            split = ("--rpc", listening[1], "--layers", f"CPU=15,{listening[1]}=15")
            return _ask(installed.llmrun, installed.variables, *split)
        finally:
            worker.terminate()


def _ask(llmrun: Path, variables: dict[str, str], *flags: str) -> str:
    command = [str(llmrun), "chat", MODEL, *_QUESTION, *flags]
    return subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def _pinned_clone(scratch: Path) -> Path:
    clone = scratch / "llmrun"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    (clone / "llmrun/toolchain/archives.toml").write_text(table_pinned_to(release_folder()), encoding="utf-8")
    author = ("-c", "user.name=llmrun", "-c", "user.email=llmrun@localhost")
    subprocess.run(["git", *author, "commit", "--quiet", "--all", "-m", "Pin the stand-ins"], cwd=clone, check=True)
    return clone


def _new_users_variables(scratch: Path, mirror_url: str) -> dict[str, str]:
    """Only the Hugging Face cache stays the user's, so that the model's download doesn't count."""
    programs = scratch / "path"
    programs.mkdir()
    (programs / "python3").symlink_to(Path(sys.executable).resolve())
    for name in _PROGRAMS:
        if found := shutil.which(name):
            (programs / name).symlink_to(found)
    folders = {
        "PATH": programs,
        "LLMRUN_HOME": scratch / "home",
        "PIP_CACHE_DIR": scratch / "pip-cache",
        "UV_CACHE_DIR": scratch / "uv-cache",
        "UV_TOOL_DIR": scratch / "tools",
        "UV_TOOL_BIN_DIR": scratch / "bin",
    }
    dropped = ("CC", "CXX", "CMAKE_ARGS", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {name: str(folder) for name, folder in folders.items()} | {"LLMRUN_PREBUILT": mirror_url}
