"""This module lists llama.cpp's published archives, and says which of them fit a machine."""

import contextlib
import functools
import os
import platform
import sys
import sysconfig
import tomllib
from dataclasses import dataclass
from pathlib import Path

from llmrun.toolchain import backend

TABLE = Path(__file__).with_suffix(".toml")

_PROCESSORS = {"x86_64": "x64", "win-amd64": "x64", "aarch64": "arm64", "arm64": "arm64", "win-arm64": "arm64"}


@dataclass(frozen=True)
class PinnedFile:
    """One file of the release, with the size and hash that it must have."""

    name: str
    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class Archive:
    """A published build. Its files are unpacked into one folder. archives.toml explains the other fields."""

    name: str
    system: str
    processor: str
    backend: str
    files: tuple[PinnedFile, ...]
    least_system: str = ""
    least_driver: str = ""
    least_capability: str = ""

    @property
    def size_bytes(self) -> int:
        return sum(each.size_bytes for each in self.files)


@dataclass(frozen=True)
class Release:
    """The release's name, the URL of its files' folder, and its archives in order of preference."""

    name: str
    url: str
    archives: tuple[Archive, ...]


@dataclass(frozen=True)
class Machine:
    """All that decides which archives fit."""

    system: str  # as in sys.platform
    processor: str  # that this Python was built for, since an emulated one can load only libraries of its own kind
    system_version: str  # of glibc or macOS; empty on Windows, and with another C library
    gpu_backends: tuple[str, ...] = ()  # those that have a device here
    nvidia_gpus: tuple[tuple[str, str], ...] = ()  # the driver's version and the compute capability of each


@functools.cache
def release() -> Release:
    """Returns the pinned release, which is read once."""
    table = tomllib.loads(TABLE.read_text(encoding="utf-8"))
    archives = []
    for name, fields in table["archives"].items():
        files = tuple(PinnedFile(**each) for each in fields.pop("files"))
        archives.append(Archive(name, files=files, **fields))
    return Release(table["release"], table["url"], tuple(archives))


def this_machine() -> Machine:
    """Describes this machine. It asks the GPUs' drivers, and needs no toolkit."""
    processor = sysconfig.get_platform() if sys.platform == "win32" else platform.machine()
    if sys.maxsize < 2**32:
        processor = f"32-bit {processor}"
    gpu_backends = tuple(name for name, _ in backend.gpus_present())
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # nvidia-smi lists the GPUs that this hides
        gpu_backends = tuple(name for name in gpu_backends if name != "CUDA")
    version = platform.mac_ver()[0] if sys.platform == "darwin" else glibc_version()
    processor = _PROCESSORS.get(processor, processor)
    return Machine(sys.platform, processor, version, gpu_backends, tuple(backend.nvidia_gpus()))


def glibc_version() -> str:
    """Returns the version of the running glibc, or nothing where the C library is another."""
    if sys.platform == "linux":
        with contextlib.suppress(ValueError, OSError):
            return (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ")
    return ""


def made_for(machine: Machine) -> list[Archive]:
    """Returns the archives for the machine's system, processor and kinds of GPU, best first. `misfit` says more."""
    return [
        each
        for each in release().archives
        if (each.system, each.processor) == (machine.system, machine.processor)
        and each.backend in (*machine.gpu_backends, "CPU")
    ]


def misfit(archive: Archive, machine: Machine) -> str | None:
    """Returns what the archive needs and the machine lacks, as the rest of a sentence about it, or None."""
    if is_older(machine.system_version, archive.least_system):
        system = "macOS" if machine.system == "darwin" else "glibc"
        found = machine.system_version or "another C library"
        return f"needs {system} {archive.least_system}, and this machine has {found}"
    if archive.least_driver and not machine.nvidia_gpus:
        return f"needs NVIDIA's driver {archive.least_driver}, and nvidia-smi doesn't tell this machine's"
    for driver, capability in machine.nvidia_gpus:
        if is_older(capability, archive.least_capability):
            return f"needs compute capability {archive.least_capability}, and a GPU here has {capability}"
        if is_older(driver, archive.least_driver):
            return f"needs NVIDIA's driver {archive.least_driver}, and this machine has {driver}"
    return None


def is_older(version: str, least: str) -> bool:
    """Compares two versions of numbers and dots. An empty one is older than any other."""
    return _numbers(version) < _numbers(least)


def _numbers(version: str) -> list[int]:
    return [int(each) for each in version.split(".") if each.isdigit()]
