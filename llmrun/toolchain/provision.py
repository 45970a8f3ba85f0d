"""Makes llmrun's own build when the installed one lacks something. The installed one is never changed."""

import os
import shutil
import threading
import zipfile
from collections.abc import Callable
from typing import Any

from llmrun import child
from llmrun.errors import NoRpcError, SetupError
from llmrun.toolchain import aligned_new, builds
from llmrun.toolchain.backend import BACKEND_NAMES, choose
from llmrun.toolchain.source import VERSION
from llmrun.toolchain.steps import exclusively, say
from llmrun.toolchain.tools import ensure_tools
from llmrun.toolchain.wheel import ensure_wheel

_lock = threading.Lock()


def call(module: str, purpose: str, argument: object, on_progress: Callable[[Any], None] | None = None) -> Any:
    """`child.call`, for a module that loads llama.cpp. Only the planner knows whether it will need RPC."""
    ensure()
    try:
        return child.call(module, purpose, argument, on_progress)
    except NoRpcError:
        ensure(rpc=True)
        return child.call(module, purpose, argument, on_progress)


def ensure(rpc: bool = False) -> None:
    with _lock:
        if lack := lacking(rpc):
            say(f"{lack} Running `llmrun setup`, which builds llama.cpp once, in llmrun's own folder.")
            set_up(builds.asked_backend())


def lacking(rpc: bool) -> str | None:
    """Why the build in use won't do."""
    if not (build := builds.in_use()):
        return "llama-cpp-python is not installed."
    if build.version != VERSION:
        return f"llama-cpp-python {build.version} is installed, and llmrun needs {VERSION}."
    if not build.is_own and (asked := builds.asked_backend()):
        return f"The build for {asked} is gone, or is of an older llama.cpp."
    if build.has_rpc:  # no published wheel has it, so somebody chose this build's backend
        return None
    if rpc:
        return "The installed llama-cpp-python has no RPC, which a split needs."
    if not build.gpu_backends and (backend := choose("").backend) != "CPU":
        return f"The installed llama-cpp-python can't use this machine's {backend} device."
    return None


def set_up(backend: str | None) -> None:
    """With no backend it keeps the GPU backend of the build in use, or else detects one."""
    cmake_args, build = os.environ.get("CMAKE_ARGS", ""), builds.in_use()
    kept = build.gpu_backends[0].lower() if build and build.gpu_backends and not cmake_args else None
    if not backend and kept and kept not in BACKEND_NAMES:
        raise SetupError(
            f"The installed llama-cpp-python is for {kept.upper()}, which llmrun can't detect. Run `llmrun setup` with "
            "the CMAKE_ARGS of that build, or choose a --backend."
        )
    choice = choose(cmake_args, backend or kept)
    try:
        with exclusively():
            wheel = ensure_wheel(ensure_tools(), choice)
            if not (site := wheel.parent.with_name("site")).exists():
                shutil.rmtree(unfinished := site.with_name("unfinished-site"), ignore_errors=True)
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(
                        unfinished, [each for each in archive.namelist() if each.startswith("llama_cpp/")]
                    )
                aligned_new.build(unfinished)
                unfinished.rename(site)
            builds.use(site, backend)
    except OSError as error:
        raise SetupError(f"The set-up failed: {error}. Mend that, or set LLMRUN_HOME to another folder.") from None
