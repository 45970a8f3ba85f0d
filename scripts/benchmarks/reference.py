"""Builds llama.cpp's own server, worker and other programs from the source and with the flags of llmrun's build."""

import json
from pathlib import Path

from setup_venv import STAMP

from llmrun.toolchain.backend import choose
from llmrun.toolchain.source import ensure_source
from llmrun.toolchain.steps import exclusively, run
from llmrun.toolchain.tools import ensure_tools
from llmrun.toolchain.wheel import build_folder, cmake_args

_TARGETS = ("llama-server", "ggml-rpc-server")
_NOT_NEEDED = ("LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL")


def reference_folder() -> Path:
    """Returns the folder that holds the programs once they are built."""
    return build_folder("reference", choose(_user_cmake_args())) / "bin"


def ensure_reference(*extra_targets: str) -> Path:
    """Builds the server, the worker and any extra programs unless they exist, and returns their folder."""
    programs = reference_folder()
    targets = (*_TARGETS, *extra_targets)
    if all((programs / target).exists() for target in targets):
        return programs
    with exclusively():
        tools = ensure_tools()
        source = ensure_source(tools) / "vendor" / "llama.cpp"
        args = [*(f"-D{option}=OFF" for option in _NOT_NEEDED), *cmake_args(choose(_user_cmake_args()))]
        cmake = tools.bin / "cmake"
        build = programs.parent
        configure = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_BUILD_TESTS=ON", *args]
        run("Configuring llama-server", [cmake, "-S", source, "-B", build, *configure], env=tools.env)
        run("Building llama-server (once)", [cmake, "--build", build, "--target", *targets], env=tools.env)
    return programs


def _user_cmake_args() -> str:
    """Returns the CMAKE_ARGS with which this checkout's .venv was built."""
    return str(json.loads(STAMP.read_bytes())["cmake_args"]) if STAMP.exists() else ""
