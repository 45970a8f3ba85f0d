"""An allocator for llmrun's own child processes that starts C++ arrays on a cache line. Linux only.

ggml's CPU backend takes its scratch memory from new[], which aligns to 16 bytes. In a process where that happens to
miss a cache line, the vector loads of flash attention straddle two, and long prompts are computed more slowly.
"""

import ctypes
import os
import shlex
import sys
from pathlib import Path

from llmrun.toolchain.builds import own_site
from llmrun.toolchain.steps import run
from llmrun.toolchain.wheel import find_compiler

SOURCE = Path(__file__).with_suffix(".cpp")


def library_path(environment: Path) -> Path:
    return environment / "lib" / "libllmrun-aligned-new.so"


def build(environment: Path) -> None:
    if sys.platform == "linux":
        library_path(environment).parent.mkdir(exist_ok=True)
        compiler = shlex.split(find_compiler())
        run("Building the allocator", [*compiler, "-O2", "-shared", "-fPIC", SOURCE, "-o", library_path(environment)])


def preload() -> None:
    """Before llama.cpp is loaded. An installation without the library works all the same."""
    if sys.platform == "linux" and (path := library_path(own_site() or Path(sys.prefix))).exists():
        ctypes.CDLL(str(path), os.RTLD_GLOBAL)
