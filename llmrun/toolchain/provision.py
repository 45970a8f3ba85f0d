"""Makes llmrun's own build when the installed one lacks something. The installed one is never changed."""

import contextlib
import os
import shutil
import threading
import zipfile
from collections.abc import Callable
from typing import Any

from llmrun.errors import NoRpcError, SetupError
from llmrun.system import child_process
from llmrun.toolchain import aligned_new, builds
from llmrun.toolchain.backend import BACKEND_NAMES, choose, names_a_backend
from llmrun.toolchain.source import VERSION
from llmrun.toolchain.steps import exclusively, say
from llmrun.toolchain.tools import ensure_tools
from llmrun.toolchain.wheel import ensure_wheel

_lock = threading.Lock()


def call(module: str, purpose: str, argument: object, on_progress: Callable[[Any], None] | None = None) -> Any:
    """`child.call`, for a module that loads llama.cpp. Only the planner knows whether it will need RPC."""
    ensure()
    try:
        return child_process.call(module, purpose, argument, on_progress)
    except NoRpcError:
        ensure(rpc=True)
        return child_process.call(module, purpose, argument, on_progress)


def ensure(rpc: bool = False) -> None:
    with _lock:
        if not (reason := (lack := lacking(rpc)) or _idle_gpu()):
            return
        say(f"{reason} Running `llmrun setup`, which builds llama.cpp once, in llmrun's own folder.")
        try:
            set_up(builds.asked_backend())
        except SetupError as error:
            if lack:
                raise
            with contextlib.suppress(OSError):
                builds.note_failure()
            say(f"{error}\nGoing on without the GPU. `llmrun setup` tries again.")


def lacking(rpc: bool) -> str | None:
    """Why the build in use won't do."""
    if not (build := builds.in_use()):
        return "llama-cpp-python is not installed."
    if build.version != VERSION:
        return f"llama-cpp-python {build.version} is installed, and llmrun needs {VERSION}."
    if not build.is_own and (asked := builds.asked_backend()):
        return f"The build for {asked} is gone, or is of an older llama.cpp."
    return "The installed llama-cpp-python has no RPC, which a split needs." if rpc and not build.has_rpc else None


def _idle_gpu() -> str | None:
    """No published wheel has RPC, so somebody chose the backend of a build that does."""
    if not (build := builds.in_use()) or build.has_rpc or build.gpu_backends or builds.has_failed():
        return None
    backend = choose("").backend
    return None if backend == "CPU" else f"The installed llama-cpp-python can't use this machine's {backend} device."


def set_up(backend: str | None) -> None:
    """With no backend it keeps the GPU backend of the build in use, or else detects one."""
    cmake_args, build = os.environ.get("CMAKE_ARGS", ""), builds.in_use()
    kept = build.gpu_backends[0].lower() if build and build.gpu_backends and not names_a_backend(cmake_args) else None
    if kept and kept not in BACKEND_NAMES and not (backend or cmake_args):
        raise SetupError(
            f"The installed llama-cpp-python is for {kept.upper()}, which llmrun can't detect. Run `llmrun setup` with "
            "the CMAKE_ARGS of that build, or choose a --backend."
        )
    choice = choose(cmake_args, backend or (kept if kept in BACKEND_NAMES else None))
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
