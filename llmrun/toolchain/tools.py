"""This module keeps the build tools in an environment of their own, so a user needs only Python and a compiler."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from llmrun.toolchain.steps import run, toolchain_folder

_INSTALLER = ("uv>=0.9",)
_ALL_TOOLS = (*_INSTALLER, "scikit-build-core>=0.11", "cmake>=3.24", "ninja")


@dataclass(frozen=True)
class Tools:
    """The folder of programs in that environment: Python, uv, CMake and Ninja."""

    bin: Path

    @property
    def env(self) -> dict[str, str]:
        """Returns the variables that put the tools first on the path."""
        return {"PATH": f"{self.bin}{os.pathsep}{os.environ.get('PATH', '')}"}


def bin_folder(venv: Path) -> Path:
    """Returns a virtual environment's folder of programs."""
    return venv / ("Scripts" if sys.platform == "win32" else "bin")


def ensure_tools() -> Tools:
    """Returns the tools, and installs them if they are missing, or if Python or the requirements have changed."""
    return _ensure(_ALL_TOOLS, "the build tools")


def ensure_uv() -> Path:
    """Returns the path of uv, without waiting for the tools that only compiling needs."""
    return _ensure(_INSTALLER, "uv").bin / "uv"


def _ensure(requirements: tuple[str, ...], title: str) -> Tools:
    venv = toolchain_folder() / f"tools-{sys.implementation.cache_tag}"
    tools = Tools(bin_folder(venv))
    stamp = venv / "installed"  # It is written last, so an interrupted installation starts again.
    wanted = " ".join((sys.base_prefix, *requirements))
    if not stamp.exists() or not stamp.read_text(encoding="utf-8").startswith(wanted):
        run("Making an environment for llmrun's tools", [sys.executable, "-m", "venv", "--clear", venv])
        run(f"Installing {title}", [tools.bin / "python", "-m", "pip", "install", *requirements])
        stamp.write_text(wanted, encoding="utf-8")
    return tools
