"""This module makes llmrun's own build when the installed one lacks something. The installed one never changes."""

import contextlib
import os
import shutil
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmrun.errors import NoRpcError, SetupError
from llmrun.system import child_process
from llmrun.toolchain import aligned_new, builds
from llmrun.toolchain.backend import BACKEND_NAMES, BackendChoice, choose, names_a_backend
from llmrun.toolchain.source import VERSION
from llmrun.toolchain.steps import exclusively, say
from llmrun.toolchain.tools import ensure_tools
from llmrun.toolchain.wheel import ensure_wheel

_lock = threading.Lock()


def call(module: str, purpose: str, argument: object, on_progress: Callable[[Any], None] | None = None) -> Any:
    """Runs `child_process.call` for a module that loads llama.cpp, after any set-up that it needs.

    Only the child knows whether it will need RPC. If it finds that missing, RPC is built and the call is made again.
    """
    ensure()
    try:
        return child_process.call(module, purpose, argument, on_progress)
    except NoRpcError:
        ensure(rpc=True)
        return child_process.call(module, purpose, argument, on_progress)


def ensure(rpc: bool = False) -> None:
    """Runs a set-up if the build in use won't do, or leaves a GPU unused. Any thread may call it.

    Raises SetupError if a needed set-up fails. One that was only for the GPU just warns.
    """
    with _lock:
        shortfall = lacking(rpc)
        reason = shortfall or _unused_gpu()
        if not reason:
            return
        say(f"{reason} Running `llmrun setup`, which builds llama.cpp once, in llmrun's own folder.")
        try:
            set_up(builds.asked_backend())
        except SetupError as error:
            if shortfall:
                raise
            with contextlib.suppress(OSError):
                builds.note_failure()
            say(f"{error}\nGoing on without the GPU. `llmrun setup` tries again.")


def lacking(rpc: bool) -> str | None:
    """Returns a sentence on why the build in use won't do, or None if it will."""
    build = builds.in_use()
    if not build:
        return "llama-cpp-python is not installed."
    if build.version != VERSION:
        return f"llama-cpp-python {build.version} is installed, and llmrun needs {VERSION}."
    asked = builds.asked_backend()
    if asked and not build.is_own:
        return f"The build for {asked} is gone, or is of an older llama.cpp."
    if rpc and not build.has_rpc:
        return "The installed llama-cpp-python has no RPC, which a split needs."
    return None


def _unused_gpu() -> str | None:
    """Returns a sentence on the GPU that a new build could use and this one can't, or None."""
    build = builds.in_use()
    # No published wheel has RPC, so somebody has chosen the backend of a build that does.
    if not build or build.has_rpc or build.gpu_backends or builds.has_failed():
        return None
    backend = choose("").backend
    return None if backend == "CPU" else f"The installed llama-cpp-python can't use this machine's {backend} device."


def set_up(backend: str | None) -> None:
    """Builds llama-cpp-python, or reuses an earlier build, and makes this environment use it. Raises SetupError."""
    choice = _choose_backend(backend)
    try:
        with exclusively():
            wheel = ensure_wheel(ensure_tools(), choice)
            site = wheel.parent.with_name("site")
            if not site.exists():
                _unpack(wheel, site)
            builds.use(site, backend)
    except OSError as error:
        raise SetupError(f"The set-up failed: {error}. Mend that, or set LLMRUN_HOME to another folder.") from None


def _choose_backend(asked: str | None) -> BackendChoice:
    """Unless the user names a backend, this keeps the GPU backend of the build in use, or else detects one."""
    cmake_args = os.environ.get("CMAKE_ARGS", "")
    build = builds.in_use()
    if asked or names_a_backend(cmake_args) or not build or not build.gpu_backends:
        return choose(cmake_args, asked)
    current = build.gpu_backends[0].lower()
    if current in BACKEND_NAMES:
        return choose(cmake_args, current)
    if not cmake_args:
        raise SetupError(
            f"The installed llama-cpp-python is for {current.upper()}, which llmrun can't detect. Run `llmrun setup` "
            "with the CMAKE_ARGS of that build, or choose a --backend."
        )
    return choose(cmake_args)


def _unpack(wheel: Path, site: Path) -> None:
    """Makes a folder to import the wheel's package from, with the allocator. It appears whole or not at all."""
    unfinished = site.with_name("unfinished-site")
    shutil.rmtree(unfinished, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unfinished, [each for each in archive.namelist() if each.startswith("llama_cpp/")])
    aligned_new.build(unfinished)
    unfinished.rename(site)
