"""This module keeps the build tools in an environment of their own, so a user needs only Python and a compiler."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from llmrun.toolchain.steps import run, toolchain_folder

_REQUIREMENTS = ("uv>=0.9", "scikit-build-core>=0.11", "cmake>=3.24", "ninja")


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
    venv = toolchain_folder() / f"tools-{sys.implementation.cache_tag}"
    tools = Tools(bin_folder(venv))
    stamp = venv / "installed"  # It is written last, so an interrupted installation starts again.
    wanted = " ".join((sys.base_prefix, *_REQUIREMENTS))
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != wanted:
        run("Making an environment for the build tools", [sys.executable, "-m", "venv", "--clear", venv])
        run("Installing the build tools", [tools.bin / "python", "-m", "pip", "install", *_REQUIREMENTS])
        stamp.write_text(wanted, encoding="utf-8")
    return tools
