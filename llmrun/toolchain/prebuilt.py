"""This module takes the best of llama.cpp's published archives that works on this machine.

An archive is unpacked into a site: a folder with the bindings' Python files and the libraries, to import `llama_cpp`
from. Nothing uses a site until a child process has checked it.
"""

import os
import shutil
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from llmrun.errors import Error
from llmrun.system import child_process
from llmrun.system.terminal import printable
from llmrun.toolchain import aligned_new, archives, builds, mirror
from llmrun.toolchain.archives import Archive
from llmrun.toolchain.backend import choose
from llmrun.toolchain.source import VERSION, ensure_source
from llmrun.toolchain.steps import say, toolchain_folder, unpack
from llmrun.toolchain.tools import ensure_tools

_CHECK_TIMEOUT_S = 300  # CUDA compiles its kernels at their first use on a GPU that the archive has no code for
_MAX_REASON_CHARACTERS = 400


def first_working_site(choices: Sequence[Archive]) -> Path | None:
    """Returns the site of the first archive that passes the check, or None. The caller holds the set-up's lock.

    A site that fails is kept, since a driver may be all that it lacks, and it is large.
    """
    source = mirror.Mirror()
    is_reachable = True
    for archive in choices:
        site = _site_of(archive)
        is_unpacked = builds.is_whole_archive(builds.libraries_of(site))
        if not (is_unpacked or is_reachable):
            continue
        try:
            if not is_unpacked:
                _install(archive, source, site)
            _check(site, archive)
        except (Error, OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            reason = _in_one_line(error, site)
            say(f"The archive {archive.name} won't do: {reason}.")
            if missing := _missing_system_library(reason):
                say(f"Every archive needs {missing}. To use one, install that, and run this again.")
                return None
            is_reachable = is_reachable and not isinstance(error, mirror.MirrorUnreachableError)
        else:
            return site
    return None


def _site_of(archive: Archive) -> Path:
    return toolchain_folder() / f"archive-{VERSION}-{archive.name}-{archive.files[0].sha256[:12]}"


def _install(archive: Archive, source: mirror.Mirror, site: Path) -> None:
    """Fetches and unpacks the archive. The site appears whole or not at all."""
    what = f"llama.cpp {archives.release().name} for {archive.backend}"
    say(printable(f"Taking {what} (the archive {archive.name}, {archive.size_bytes / 1e6:,.0f} MB) from {source}."))
    files = [source.fetch(each) for each in archive.files]
    unfinished = toolchain_folder() / "unfinished-archive"
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        shutil.copytree(_bindings(), unfinished / "llama_cpp", ignore=shutil.ignore_patterns("lib"))
        libraries = builds.libraries_of(unfinished)
        for file in files:
            _unpack_flat(file, libraries)
        builds.note_archive(libraries, archive.name, str(source))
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


def _missing_system_library(reason: str) -> str | None:
    """Returns the library that a failed check lacked, if it is one that a machine without a compiler may not have."""
    if "libgomp.so" in reason:
        return "OpenMP's library (`apt install libgomp1`, `dnf install libgomp`)"
    runtime = Path(os.environ.get("SYSTEMROOT", ""), "System32", "msvcp140.dll")
    if "or one of its dependencies" in reason and not runtime.exists():  # Windows doesn't say which one.
        return "Microsoft's Visual C++ Redistributable"
    return None


def _in_one_line(error: Exception, site: Path) -> str:
    text = " ".join(str(error).replace(f"{builds.libraries_of(site)}{os.sep}", "").split())
    return printable(text.removesuffix(" Run `llmrun doctor`.")[:_MAX_REASON_CHARACTERS].rstrip("."))
