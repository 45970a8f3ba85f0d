"""This module gets llmrun its own build when the installed one lacks something. The installed one never changes."""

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
from llmrun.toolchain import aligned_new, builds, prebuilt
from llmrun.toolchain.archives import Archive
from llmrun.toolchain.backend import BACKEND_NAMES, BackendChoice, choose, names_a_backend
from llmrun.toolchain.source import VERSION
from llmrun.toolchain.steps import exclusively, say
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
        say(f"{reason} Running `llmrun setup`, which puts llama.cpp into llmrun's own folder, once.")
        try:
            set_up(builds.asked_backend(), builds.asked_to_compile())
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
    if not build.has_libraries and not build.is_named_by_variable:
        return "llama.cpp's libraries are not installed yet."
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
    backend = best_backend()
    return None if backend == "CPU" else f"The installed llama-cpp-python can't use this machine's {backend} device."


def best_backend() -> str:
    """Returns the name of the backend that a set-up would try first."""
    archives = archives_to_try()
    return archives[0].backend if archives else choose("").backend


def archives_to_try() -> list[Archive]:
    """Returns the archives that a set-up with no flags and no earlier --backend would try, best first."""
    if builds.asked_to_compile():
        return []
    return prebuilt.candidates(_backend_to_keep(), os.environ.get("CMAKE_ARGS", ""), quiet=True)


def set_up(backend: str | None, compiles: bool = False) -> None:
    """Makes this environment use an archive, or else a build, which may be an earlier one. Raises SetupError.

    With `compiles`, no archive is tried.
    """
    cmake_args = os.environ.get("CMAKE_ARGS", "")
    try:
        with exclusively():
            archives = [] if compiles else prebuilt.candidates(backend or _backend_to_keep(), cmake_args)
            site = prebuilt.first_working_site(archives) or _compiled_site(_choose_backend(backend, cmake_args))
            builds.use(site, backend, compiles)
    except OSError as error:
        raise SetupError(f"The set-up failed: {error}. Mend that, or set LLMRUN_HOME to another folder.") from None


def _backend_to_keep() -> str | None:
    """Returns the GPU backend that the build in use was compiled for. An archive's may only have been second best."""
    build = builds.in_use()
    return build.gpu_backends[0].lower() if build and build.gpu_backends and not build.is_from_archive else None


def _choose_backend(asked: str | None, cmake_args: str) -> BackendChoice:
    """Unless the user names a backend, this detects one. It never gives up a GPU that the build in use has."""
    build = builds.in_use()
    if asked or names_a_backend(cmake_args) or not build or not build.gpu_backends:
        return choose(cmake_args, asked)
    if build.is_from_archive and (detected := choose(cmake_args)).backend != "CPU":
        return detected
    current = build.gpu_backends[0].lower()
    if current in BACKEND_NAMES:
        return choose(cmake_args, current)
    if not cmake_args:
        raise SetupError(
            f"The installed llama-cpp-python is for {current.upper()}, which llmrun can't detect. Run `llmrun setup` "
            "with the CMAKE_ARGS of that build, or choose a --backend."
        )
    return choose(cmake_args)


def _compiled_site(choice: BackendChoice) -> Path:
    wheel = ensure_wheel(choice)
    site = wheel.parent.with_name("site")
    if not site.exists():
        _unpack(wheel, site)
    return site


def _unpack(wheel: Path, site: Path) -> None:
    """Makes a folder to import the wheel's package from, with the allocator. It appears whole or not at all."""
    unfinished = site.with_name("unfinished-site")
    shutil.rmtree(unfinished, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unfinished, [each for each in archive.namelist() if each.startswith("llama_cpp/")])
    aligned_new.build(unfinished)
    unfinished.rename(site)
