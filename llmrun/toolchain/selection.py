"""This module decides which archives a set-up tries, and what it compiles if none works. It installs nothing."""

import sys
from dataclasses import dataclass

from llmrun.errors import SetupError
from llmrun.toolchain import archives, mirror, wheel
from llmrun.toolchain.archives import Archive
from llmrun.toolchain.backend import BACKEND_NAMES, BackendChoice, choose, names_a_backend
from llmrun.toolchain.builds import Build
from llmrun.toolchain.steps import say


@dataclass(frozen=True)
class SetupRequest:
    """What the user has asked for, and the GPU backend that a set-up must not take from them."""

    backend: str | None = None  # of --backend
    compiles: bool = False  # of --build
    cmake_args: str = ""
    current_backend: str | None = None  # of the build that is to be replaced, in lower case
    is_current_compiled: bool = False  # An archive's backend may only have been second best.

    @classmethod
    def replacing(cls, build: Build | None, backend: str | None, compiles: bool, cmake_args: str) -> "SetupRequest":
        if not (build and build.gpu_backends):
            return cls(backend, compiles, cmake_args)
        return cls(backend, compiles, cmake_args, build.gpu_backends[0].lower(), not build.is_from_archive)


def archives_to_try(request: SetupRequest, *, quiet: bool = False) -> list[Archive]:
    """Returns the archives to try before compiling, best first. Unless `quiet`, it says why a better one won't fit."""
    if request.compiles or request.cmake_args.strip() or mirror.is_off():
        return []
    backend = request.backend or (request.current_backend if request.is_current_compiled else None)
    machine = archives.this_machine()
    found = [each for each in archives.made_for(machine) if backend in (None, each.backend.lower())]
    remarks = []
    if not found:
        what = f"{machine.system} on {machine.processor}" + (f" with the backend {backend}" if backend else "")
        remarks.append(f"No archive of llama.cpp fits this machine ({what}).")
    fitting = []
    for archive in _unless_compiling_is_better(found, backend):
        if reason := archives.misfit(archive, machine):
            remarks.append(f"The archive {archive.name} {reason}.")
        else:
            fitting.append(archive)
    is_gpu_unused = machine.gpu_backends and fitting and fitting[0].backend == "CPU"
    if is_gpu_unused and not backend and "Vulkan" not in machine.gpu_backends and sys.platform == "linux":
        remarks.append(
            "To use the GPU with Vulkan, install `libvulkan1` and its Vulkan driver, and run `llmrun setup`."
        )
    if not quiet:
        for remark in remarks:
            say(remark)
    return fitting


def backend_to_compile(request: SetupRequest) -> BackendChoice:
    """Returns the backend that is asked for, or else the current one or a detected one.

    Raises SetupError, naming the toolkit, rather than give up a GPU that is in use.
    """
    cmake_args = request.cmake_args
    current = request.current_backend
    if request.backend or names_a_backend(cmake_args) or not current:
        return choose(cmake_args, request.backend)
    if not request.is_current_compiled and (detected := choose(cmake_args)).backend != "CPU":
        return detected
    if current in BACKEND_NAMES:
        return choose(cmake_args, current)
    if not cmake_args:
        raise SetupError(
            f"The installed llama-cpp-python is for {current.upper()}, which llmrun can't detect. Run `llmrun setup` "
            "with the CMAKE_ARGS of that build, or choose a --backend."
        )
    return choose(cmake_args)


def _unless_compiling_is_better(found: list[Archive], backend: str | None) -> list[Archive]:
    """Leaves out the archives that are no better than a finished build, and the CPU's if a build would use a GPU."""
    try:
        compiled = choose("", backend)
        is_built = wheel.is_built(compiled)
        if not is_built:
            wheel.check_machine()
    except SetupError:
        return found
    if compiled.backend != "CPU" and is_built:
        return []
    if compiled.backend != "CPU" or is_built:
        return [each for each in found if each.backend != "CPU"]
    return found
