"""A private environment with the build tools, so that a user needs only Python and a C++ compiler."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from llmrun.toolchain.steps import run, toolchain_folder

_REQUIREMENTS = ("uv>=0.9", "scikit-build-core>=0.11", "cmake>=3.24", "ninja")


@dataclass(frozen=True)
class Tools:
    bin: Path

    @property
    def env(self) -> dict[str, str]:
        """Puts the tools first on the path."""
        return {"PATH": f"{self.bin}{os.pathsep}{os.environ.get('PATH', '')}"}


def bin_folder(venv: Path) -> Path:
    return venv / ("Scripts" if sys.platform == "win32" else "bin")


def ensure_tools() -> Tools:
    venv = toolchain_folder() / f"tools-{sys.implementation.cache_tag}"
    tools = Tools(bin_folder(venv))
    done, wanted = venv / "installed", " ".join((sys.base_prefix, *_REQUIREMENTS))
    if not done.exists() or done.read_text(encoding="utf-8") != wanted:
        run("Making an environment for the build tools", [sys.executable, "-m", "venv", "--clear", venv])
        run("Installing the build tools", [tools.bin / "python", "-m", "pip", "install", *_REQUIREMENTS])
        done.write_text(wanted, encoding="utf-8")
    return tools
