"""This module says which build of llama-cpp-python llmrun uses, and what that has. Nothing here loads it.

It is the installed one, until `llmrun setup` has made one for this Python environment in llmrun's cache folder.
"""

import contextlib
import hashlib
import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmrun.system.paths import cache_folder
from llmrun.system.stored_json import read_json, write_json
from llmrun.toolchain.backend import processor
from llmrun.toolchain.source import VERSION

FORMAT_VERSION = 1
LIBRARY_VARIABLE = "LLAMA_CPP_LIB_PATH"  # the bindings' own

_ARCHIVE_NOTE = "llmrun-archive.json"  # lies among an archive's libraries, so that it goes wherever they are copied

# The keys are the names of ggml's libraries.
_GPU_BACKENDS = {
    "cuda": "CUDA",
    "metal": "Metal",
    "hip": "ROCm",
    "vulkan": "Vulkan",
    "sycl": "SYCL",
    "musa": "MUSA",
    "cann": "CANN",
    "opencl": "OPENCL",
}

_site_on_trial: Path | None = None


@dataclass(frozen=True)
class Build:
    """A build of llama-cpp-python. What it has is read from the names of its library files."""

    libraries: Path
    version: str
    is_own: bool = False  # whether `llmrun setup` made it

    @property
    def has_libraries(self) -> bool:
        """False if only the bindings' Python files are installed."""
        return any(self.libraries.glob("*llama.*"))

    @property
    def archive(self) -> str | None:
        """Returns the name of the archive that the libraries were unpacked from, if they were."""
        return _archive_note(self.libraries).get("archive")

    @property
    def is_from_archive(self) -> bool:
        return self.archive is not None

    @property
    def is_named_by_variable(self) -> bool:
        """True if the user has pointed the bindings at these libraries."""
        return bool(os.environ.get(LIBRARY_VARIABLE)) and not self.is_own

    @property
    def origin(self) -> str:
        """Returns where the libraries came from, in words."""
        if self.archive:
            return f"the archive {self.archive} from {_archive_note(self.libraries).get('source')}"
        if self.is_named_by_variable:
            return f"from the folder in {LIBRARY_VARIABLE}"
        # No published wheel has RPC.
        return "compiled from source" if self.has_rpc else "installed with llama-cpp-python"

    @property
    def has_rpc(self) -> bool:
        return self._has("rpc")

    @property
    def has_vision(self) -> bool:
        return any(self.libraries.glob("*mtmd.*"))

    @property
    def gpu_backends(self) -> list[str]:
        return [backend for library, backend in _GPU_BACKENDS.items() if self._has(library)]

    def _has(self, library: str) -> bool:
        return any(self.libraries.glob(f"*ggml-{library}.*"))

    def __str__(self) -> str:
        backends = " and ".join(self.gpu_backends) or "the CPU"
        return f"llama-cpp-python {self.version} for {backends}, {'with' if self.has_rpc else 'without'} RPC"


def in_use() -> Build | None:
    """Returns the build that a child process would load, or None if there is none."""
    if site := own_site():
        return Build(libraries_of(site), VERSION, is_own=True)
    package = installed_package()
    version = installed_version()
    if not (package and version):
        return None
    return Build(Path(os.environ.get(LIBRARY_VARIABLE) or package / "lib").absolute(), version)


def libraries_of(site: Path) -> Path:
    """Returns the libraries' folder in a folder that `llama_cpp` is imported from."""
    return site / "llama_cpp" / "lib"


def installed_package() -> Path | None:
    """Returns the folder of this environment's `llama_cpp`, or None."""
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec("llama_cpp")
        if spec and spec.origin:
            return Path(spec.origin).parent
    return None


def installed_version() -> str | None:
    """Returns the version of this environment's llama-cpp-python, or None."""
    from importlib.metadata import PackageNotFoundError, version  # It is slow to import.

    try:
        return version("llama-cpp-python")
    except PackageNotFoundError:
        return None


def own_site() -> Path | None:
    """Returns the folder to import llmrun's own build from, if there is one for this version and processor."""
    site = _site_on_trial or _record().get("sites", {}).get(_build_key())
    return Path(site) if site and Path(site, "llama_cpp").is_dir() else None


def try_out(site: Path) -> None:
    """Makes this process alone use the build in `site`. Call it before `llmrun.native` is imported."""
    global _site_on_trial
    _site_on_trial = site


def note_archive(libraries: Path, archive: str, source: str) -> None:
    """Records which archive the libraries were unpacked from, where that was fetched, and the size of each file."""
    note = {"archive": archive, "source": source, "sizes": _sizes_in(libraries)}
    write_json(libraries / _ARCHIVE_NOTE, FORMAT_VERSION, note)


def is_whole_archive(libraries: Path) -> bool:
    """True if the folder has an archive's files, and none has gone or changed its size since it was unpacked."""
    sizes = _archive_note(libraries).get("sizes")
    return isinstance(sizes, dict) and sizes.items() <= _sizes_in(libraries).items()


def asked_backend() -> str | None:
    """Returns the backend of the last `llmrun setup --backend`, which outlasts an upgrade."""
    return _record().get("backend")


def asked_to_compile() -> bool:
    """True if the last set-up was asked to compile, with `--build`. That outlasts an upgrade too."""
    return bool(_record().get("compile"))


def has_failed() -> bool:
    """True if a set-up that was started only for a GPU has failed, so that it is not started again by itself."""
    return _record().get("failed") == _build_key()


def use(site: Path, backend: str | None, compiles: bool) -> None:
    """Makes this Python environment use the build in `site` from now on, and records what was asked for."""
    sites = _record().get("sites", {}) | {_build_key(): str(site)}
    _update(sites=sites, backend=backend, compile=compiles, failed=None)


def note_failure() -> None:
    """Makes `has_failed` true, until a set-up succeeds or the pinned version changes."""
    _update(failed=_build_key())


def forget(environment: Path) -> None:
    """Makes that Python environment use its installed build again."""
    _path(environment).unlink(missing_ok=True)


def _archive_note(libraries: Path) -> dict[str, Any]:
    try:
        return read_json(libraries / _ARCHIVE_NOTE, FORMAT_VERSION)
    except (OSError, ValueError):
        return {}


def _sizes_in(folder: Path) -> dict[str, int]:
    return {
        each.name: each.stat().st_size for each in folder.iterdir() if each.is_file() and each.name != _ARCHIVE_NOTE
    }


def _build_key() -> str:
    """Returns what a recorded build must match to be of use."""
    return f"{VERSION} {processor()}"


def _record() -> dict[str, Any]:
    try:
        return read_json(_path(Path(sys.prefix)), FORMAT_VERSION)
    except (OSError, ValueError):
        return {}


def _update(**changes: object) -> None:
    write_json(_path(Path(sys.prefix)), FORMAT_VERSION, _record() | changes)


def _path(environment: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(environment.resolve())).hexdigest()[:12]
    return cache_folder() / "toolchain" / f"in-use-{digest}.json"
