"""This module gets llmrun its own build when the installed one lacks something. The installed one never changes."""

import contextlib
import os
import shutil
import threading
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llmrun.errors import NoRpcError, SetupError
from llmrun.system import child_process
from llmrun.toolchain import aligned_new, archives, builds, mirror, prebuilt, selection
from llmrun.toolchain.archives import Archive
from llmrun.toolchain.backend import BackendChoice, choose
from llmrun.toolchain.selection import SetupRequest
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
    choices = archives_to_try()
    return choices[0].backend if choices else choose("").backend


def archives_to_try() -> list[Archive]:
    """Returns the archives that a set-up with no flags would try, best first."""
    return selection.archives_to_try(_request(builds.asked_backend(), builds.asked_to_compile()), quiet=True)


def set_up(backend: str | None, compiles: bool = False, *, anew: bool = False) -> None:
    """Makes this environment use an archive, or else a build, which may be an earlier one. Raises SetupError.

    With `compiles`, no archive is tried. With `anew`, the GPU backend of the build in use need not be kept.
    """
    request = _request(backend, compiles, anew)
    if choices := selection.archives_to_try(request):
        with _setting_up():
            if site := prebuilt.first_working_site(choices):
                builds.use(site, backend, compiles)
                return
    choice = selection.backend_to_compile(request)
    with _setting_up():
        builds.use(_compiled_site(choice), backend, compiles)


def improve() -> None:
    """Runs a set-up with the choices of the last one, if that may give more than the build in use."""
    build = builds.in_use()
    backend = builds.asked_backend()
    compiles = builds.asked_to_compile()
    if not build or lacking(rpc=True) or not build.has_vision or os.environ.get("CMAKE_ARGS"):
        set_up(backend, compiles)
        return
    current = next((each for each in archives.release().archives if each.name == build.archive), None)
    is_cpu_by_default = not build.gpu_backends and not backend
    if is_cpu_by_default and best_backend() != "CPU":
        set_up(backend, compiles)
    elif current and not mirror.is_off():
        _refresh(current)


def _refresh(current: Archive) -> None:
    """Moves from the archive in use to a better one that works by now, or else checks and repairs it.

    Raises SetupError rather than take a worse one, since a GPU may only be busy, or waiting for a restart.
    """
    ranked = archives.release().archives
    better = [each for each in archives_to_try() if ranked.index(each) < ranked.index(current)]
    with _setting_up():
        if not (site := prebuilt.first_working_site([*better, current])):
            raise SetupError(
                "Nothing was changed. Mend that and run this again, or let llmrun choose anew: "
                "`llmrun setup --backend auto`."
            )
        builds.use(site, builds.asked_backend(), compiles=False)


def _request(backend: str | None, compiles: bool, anew: bool = False) -> SetupRequest:
    return SetupRequest.replacing(
        None if anew else builds.in_use(), backend, compiles, os.environ.get("CMAKE_ARGS", "")
    )


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    try:
        with exclusively():
            yield
    except OSError as error:
        raise SetupError(f"The set-up failed: {error}. Mend that, or set LLMRUN_HOME to another folder.") from None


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
