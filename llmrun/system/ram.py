"""Measures how much RAM this machine really has free.

Neither usual figure will do: ggml reports all RAM as free, and the system counts memory-mapped models as cache that it
could drop. Limits of cgroups count too.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from llmrun.system.cgroups import cgroup_folders


class AmdCard(NamedTuple):
    """The two memories of a GPU under Linux's amdgpu driver."""

    vram_bytes: int  # a card's own, or an integrated GPU's carve-out
    gtt_bytes: int  # the most RAM that it may map


class Ram(NamedTuple):
    """What the operating system says of the RAM, and of the GPUs that share it."""

    free_bytes: int
    total_bytes: int
    wired_bytes: int = 0  # on macOS: the kernel's, and what all processes keep on the GPU
    reserved_bytes: int | None = None  # on Windows: installed, but kept from the system by the firmware
    amd_cards: tuple[AmdCard, ...] = ()


class _CgroupNames(NamedTuple):
    """Holds what one version of cgroups calls its figures."""

    limit_file: str
    usage_file: str
    # These are keys in memory.stat.
    cache_key: str
    mapped_key: str
    shared_key: str


_CGROUP_V2 = _CgroupNames("memory.max", "memory.current", "file", "file_mapped", "shmem")
_CGROUP_V1 = _CgroupNames(
    "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_mapped_file", "total_shmem"
)


def measure_ram(root: Path = Path("/")) -> Ram:
    """Returns the figures of this moment. Tests give a `root` with a /proc and a /sys of theirs."""
    memory = psutil.virtual_memory()
    wired_bytes = getattr(memory, "wired", 0)
    return Ram(free_ram_bytes(root), memory.total, wired_bytes, _reserved_bytes(memory.total), tuple(_amd_cards(root)))


def free_ram_bytes(root: Path = Path("/")) -> int:
    """Returns the RAM that can be taken without evicting a mapped file. Tests give a `root` with a /proc of theirs."""
    meminfo_kib = _read_figures(root / "proc/meminfo")
    # Shared memory counts as mapped too, and is not among what is available in the first place.
    mapped_bytes = 1024 * max(0, meminfo_kib.get("Mapped:", 0) - meminfo_kib.get("Shmem:", 0))
    system_bytes = psutil.virtual_memory().available - mapped_bytes
    return max(0, min([system_bytes, *_free_bytes_in_cgroups(root)]))


def _free_bytes_in_cgroups(root: Path) -> Iterator[int]:
    """Yields what is left under each limit that applies to this process."""
    for folder in cgroup_folders(root, "memory"):
        for names in (_CGROUP_V2, _CGROUP_V1):
            with contextlib.suppress(OSError, ValueError):  # the other version's files are missing; no limit is "max"
                limit_bytes = int((folder / names.limit_file).read_text())
                used_bytes = int((folder / names.usage_file).read_text())
                stat = _read_figures(folder / "memory.stat")
                # The usage includes the file cache, which can be dropped unless it is mapped or shared.
                held_bytes = max(stat.get(names.mapped_key, 0), stat.get(names.shared_key, 0))
                droppable_bytes = max(0, stat.get(names.cache_key, 0) - held_bytes)
                yield limit_bytes - used_bytes + droppable_bytes


def _amd_cards(root: Path) -> Iterator[AmdCard]:
    for vram_file in sorted(root.glob("sys/class/drm/card*/device/mem_info_vram_total")):
        with contextlib.suppress(OSError, ValueError):
            yield AmdCard(int(vram_file.read_text()), int(vram_file.with_name("mem_info_gtt_total").read_text()))


def _reserved_bytes(total_bytes: int) -> int | None:
    installed_kib = ctypes.c_uint64()
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(installed_kib))  # a failure leaves 0
    return max(0, 1024 * installed_kib.value - total_bytes) if installed_kib.value else None


def _read_figures(path: Path) -> dict[str, int]:
    """Returns the figures in a file of `NAME NUMBER` lines, or none if it can't be read."""
    try:
        return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError, IndexError):
        return {}


def return_freed_memory() -> None:
    """Has glibc give the system what this process has freed. Other C libraries need no telling."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
