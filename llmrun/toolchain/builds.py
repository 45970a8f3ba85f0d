"""Which build of llama-cpp-python llmrun uses, and what that has. Nothing here loads it.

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

# By the names of ggml's libraries.
_GPU_BACKENDS = {"cuda": "CUDA", "metal": "Metal", "hip": "ROCm", "vulkan": "Vulkan"} | {
    name: name.upper() for name in ("sycl", "musa", "cann", "opencl")
}


@dataclass(frozen=True)
class Build:
    libraries: Path
    version: str
    is_own: bool = False

    @property
    def has_rpc(self) -> bool:
        return self._has("rpc")

    @property
    def gpu_backends(self) -> list[str]:
        return [backend for library, backend in _GPU_BACKENDS.items() if self._has(library)]

    def _has(self, library: str) -> bool:
        return any(self.libraries.glob(f"*ggml-{library}.*"))

    def __str__(self) -> str:
        backends = " and ".join(self.gpu_backends) or "the CPU"
        return f"llama-cpp-python {self.version} for {backends}, {'with' if self.has_rpc else 'without'} RPC"


def in_use() -> Build | None:
    from importlib.metadata import version  # slow, and an engine needs only `own_site`

    if site := own_site():
        return Build(site / "llama_cpp" / "lib", VERSION, is_own=True)
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec("llama_cpp")) and spec.origin:
            libraries = Path(os.environ.get(LIBRARY_VARIABLE) or Path(spec.origin).with_name("lib"))
            return Build(libraries, version("llama-cpp-python"))
    return None


def own_site() -> Path | None:
    """The folder to import llmrun's own build from."""
    site = _record().get("sites", {}).get(_kind())
    return Path(site) if site and Path(site, "llama_cpp").is_dir() else None


def asked_backend() -> str | None:
    """Of the last `llmrun setup --backend`, which outlasts an upgrade."""
    return _record().get("backend")


def has_failed() -> bool:
    return _record().get("failed") == _kind()


def use(site: Path, backend: str | None) -> None:
    _update(sites=_record().get("sites", {}) | {_kind(): str(site)}, backend=backend, failed=None)


def note_failure() -> None:
    _update(failed=_kind())


def forget(environment: Path) -> None:
    _path(environment).unlink(missing_ok=True)


def _kind() -> str:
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
