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


@dataclass(frozen=True)
class Build:
    """A build of llama-cpp-python. What it has is read from the names of its library files."""

    libraries: Path
    version: str
    is_own: bool = False  # whether `llmrun setup` made it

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
    from importlib.metadata import version  # It is slow to import, and an engine needs only `own_site`.

    if site := own_site():
        return Build(site / "llama_cpp" / "lib", VERSION, is_own=True)
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec("llama_cpp")
        if spec and spec.origin:
            libraries = Path(os.environ.get(LIBRARY_VARIABLE) or Path(spec.origin).with_name("lib"))
            return Build(libraries, version("llama-cpp-python"))
    return None


def own_site() -> Path | None:
    """Returns the folder to import llmrun's own build from, if there is one for this version and processor."""
    site = _record().get("sites", {}).get(_build_key())
    return Path(site) if site and Path(site, "llama_cpp").is_dir() else None


def asked_backend() -> str | None:
    """Returns the backend of the last `llmrun setup --backend`, which outlasts an upgrade."""
    return _record().get("backend")


def has_failed() -> bool:
    """True if a set-up that was started only for a GPU has failed, so that it is not started again by itself."""
    return _record().get("failed") == _build_key()


def use(site: Path, backend: str | None) -> None:
    """Makes this Python environment use the build in `site` from now on, and records the backend asked for."""
    sites = _record().get("sites", {}) | {_build_key(): str(site)}
    _update(sites=sites, backend=backend, failed=None)


def note_failure() -> None:
    """Makes `has_failed` true, until a set-up succeeds or the pinned version changes."""
    _update(failed=_build_key())


def forget(environment: Path) -> None:
    """Makes that Python environment use its installed build again."""
    _path(environment).unlink(missing_ok=True)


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
