"""This module takes the best of llama.cpp's published archives that works on this machine.

An archive is unpacked into a site: a folder with the bindings' Python files and the libraries, to import `llama_cpp`
from. Nothing uses a site until a child process has checked it.
"""

import contextlib
import os
import shutil
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from llmrun.errors import Error, SetupError
from llmrun.system import child_process
from llmrun.system.terminal import printable
from llmrun.toolchain import aligned_new, archives, builds, mirror, wheel
from llmrun.toolchain.archives import Archive
from llmrun.toolchain.backend import choose
from llmrun.toolchain.source import VERSION, ensure_source
from llmrun.toolchain.steps import say, toolchain_folder, unpack
from llmrun.toolchain.tools import ensure_tools

_CHECK_TIMEOUT_S = 300  # CUDA compiles its kernels at their first use on a GPU that the archive has no code for
_MAX_REASON_CHARACTERS = 400

# Machines without a compiler often lack these too. The keys are parts of the loader's errors.
_FIXES = {
    "libgomp.so": "install OpenMP's library (`apt install libgomp1`, `dnf install libgomp`)",
    "libvulkan.so": "install Vulkan's loader (`apt install libvulkan1`, `dnf install vulkan-loader`)",
    "or one of its dependencies": "install Microsoft's Visual C++ Redistributable",
}


def candidates(backend: str | None, cmake_args: str, *, quiet: bool = False) -> list[Archive]:
    """Returns the archives to try before compiling, best first, and says why any other that could serve is left out.

    With a `backend`, they are those for that backend alone.
    """
    if cmake_args.strip() or mirror.is_off():
        return []
    machine = archives.this_machine()
    found = [each for each in archives.made_for(machine) if backend in (None, each.backend.lower())]
    remarks = []
    if not found:
        what = f"{machine.system} on {machine.processor}" + (f" with a {backend} device found" if backend else "")
        remarks.append(f"No archive of llama.cpp fits: llmrun knows none for {what}.")
    fitting: list[Archive] = []
    for archive in _unless_compiling_is_better(found, backend):
        if reason := archives.misfit(archive, machine):
            remarks.append(f"The archive {archive.name} {reason}.")
        else:
            fitting.append(archive)
    if not quiet:
        for remark in remarks:
            say(remark)
    return fitting


def first_working_site(choices: Sequence[Archive]) -> Path | None:
    """Returns the site of the first archive that passes the check, or None. The caller holds the set-up's lock."""
    source: mirror.Mirror | None = mirror.Mirror()
    for archive in choices:
        site = _site_of(archive)
        with contextlib.suppress(Error):  # If it has been damaged, it is fetched again.
            if site.exists():
                _check(site, archive)
                return site
        if not source:
            continue
        try:
            _install(archive, source, site)
            return site
        except (Error, OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            say(f"The archive {archive.name} won't do: {_in_one_line(error)}.")
            if isinstance(error, mirror.MirrorUnreachableError):
                source = None
    return None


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


def _site_of(archive: Archive) -> Path:
    return toolchain_folder() / f"archive-{VERSION}-{archive.name}-{archive.files[0].sha256[:12]}"


def _unfinished_site() -> Path:
    return toolchain_folder() / "unfinished-archive"


def _install(archive: Archive, source: mirror.Mirror, site: Path) -> None:
    """Fetches, unpacks and checks the archive. The site appears only if it passes.

    If it fails the check, its downloads are kept, since a driver or a library may be all that is missing.
    """
    what = f"llama.cpp {archives.release().name} for {archive.backend}"
    say(printable(f"Taking {what} (the archive {archive.name}, {archive.size_bytes / 1e6:,.0f} MB) from {source}."))
    files = [source.fetch(each) for each in archive.files]
    unfinished = _unfinished_site()
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        shutil.copytree(_bindings(), unfinished / "llama_cpp", ignore=shutil.ignore_patterns("lib"))
        libraries = builds.libraries_of(unfinished)
        for file in files:
            _unpack_flat(file, libraries)
        builds.note_archive(libraries, archive.name, str(source))
        _check(unfinished, archive)
        aligned_new.build_if_possible(unfinished)
        shutil.rmtree(site, ignore_errors=True)
        unfinished.rename(site)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    for each in archive.files:
        source.discard(each)


def _bindings() -> Path:
    """Returns a folder with the Python files of the pinned llama-cpp-python."""
    package = builds.installed_package()
    if package and builds.installed_version() == VERSION:
        return package
    return ensure_source(ensure_tools()) / "llama_cpp"


def _unpack_flat(file: Path, libraries: Path) -> None:
    """Adds an archive's files to the folder, without the top folder that a tar file has and a zip file lacks."""
    scratch = libraries.with_name("unpacked")
    unpack(file, scratch)
    libraries.mkdir(exist_ok=True)
    top = list(scratch.iterdir())
    for member in list(top[0].iterdir()) if len(top) == 1 and top[0].is_dir() else top:
        member.replace(libraries / member.name)
    shutil.rmtree(scratch)


def _check(site: Path, archive: Archive) -> None:
    """Raises an Error unless the site's libraries are the pinned ones, see their GPU and compute correctly."""
    module = "llmrun.planning.build_check_process"
    devices = child_process.call(module, "checks it", (site, archive.backend), timeout_s=_CHECK_TIMEOUT_S)
    say(printable(f"The archive {archive.name} has RPC, and computes correctly on {', '.join(devices)}."))
    _mention_better_build(archive)


def _mention_better_build(archive: Archive) -> None:
    if archive.backend == "Vulkan":
        compiled = choose("")
        if compiled.backend in ("CUDA", "ROCm"):
            say(f"`llmrun setup --build` would compile llama.cpp for {compiled.backend}, which may be faster.")


def _in_one_line(error: Exception) -> str:
    text = " ".join(str(error).split()).removesuffix(" Run `llmrun doctor`.")
    text = text.replace(f"{builds.libraries_of(_unfinished_site())}{os.sep}", "")  # That folder is gone.
    fixes = [fix for symptom, fix in _FIXES.items() if symptom in text]
    reason = printable(text[:_MAX_REASON_CHARACTERS].rstrip("."))
    return f"{reason}. To use it, {fixes[0]}, and run `llmrun setup`" if fixes else reason
