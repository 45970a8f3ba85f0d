"""This module builds and loads an allocator that starts C++ arrays on a cache line, for child processes on Linux.

ggml's CPU backend takes its scratch memory from new[], which aligns to 16 bytes. In a process where that happens to
miss a cache line, the vector loads of flash attention straddle two, and long prompts are computed more slowly.
"""

import contextlib
import ctypes
import os
import shlex
import sys
from pathlib import Path

from llmrun.errors import SetupError
from llmrun.toolchain.builds import own_site
from llmrun.toolchain.steps import run
from llmrun.toolchain.wheel import find_compiler

SOURCE = Path(__file__).with_suffix(".cpp")


def library_path(environment: Path) -> Path:
    """Returns the allocator's place in a virtual environment, or in the folder of llmrun's own build."""
    return environment / "lib" / "libllmrun-aligned-new.so"


def build(environment: Path) -> None:
    """Compiles the allocator into that environment. It does nothing on other systems than Linux."""
    if sys.platform == "linux":
        compiler = shlex.split(find_compiler())
        library_path(environment).parent.mkdir(exist_ok=True)
        run("Building the allocator", [*compiler, "-O2", "-shared", "-fPIC", SOURCE, "-o", library_path(environment)])


def build_if_possible(environment: Path) -> None:
    """Does what `build` does if a compiler works. An archive needs none, and without this is a few percent slower."""
    with contextlib.suppress(SetupError, OSError):
        build(environment)


def preload() -> None:
    """Loads the allocator, if it has been built. Call it before llama.cpp is loaded."""
    if sys.platform == "linux":
        path = library_path(own_site() or Path(sys.prefix))
        if path.exists():
            ctypes.CDLL(str(path), os.RTLD_GLOBAL)
