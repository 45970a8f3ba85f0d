"""Measures how much RAM this machine really has free.

Neither usual figure will do: ggml reports all RAM as free, and the system counts memory-mapped models as cache that it
could drop. Limits of cgroups count too.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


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


def free_ram_bytes(root: Path = Path("/")) -> int:
    """Returns the RAM that can be taken without evicting a mapped file. Tests give a `root` with a /proc of theirs."""
    meminfo_kib = _read_figures(root / "proc/meminfo")
    # Shared memory counts as mapped too, and is not among what is available in the first place.
    mapped_bytes = 1024 * max(0, meminfo_kib.get("Mapped:", 0) - meminfo_kib.get("Shmem:", 0))
    system_bytes = psutil.virtual_memory().available - mapped_bytes
    return max(0, min([system_bytes, *_free_bytes_in_cgroups(root)]))


def _free_bytes_in_cgroups(root: Path) -> Iterator[int]:
    """Yields what is left under each limit that applies to this process."""
    for folder in _cgroup_folders(root):
        for names in (_CGROUP_V2, _CGROUP_V1):
            with contextlib.suppress(OSError, ValueError):  # the other version's files are missing; no limit is "max"
                limit_bytes = int((folder / names.limit_file).read_text())
                used_bytes = int((folder / names.usage_file).read_text())
                stat = _read_figures(folder / "memory.stat")
                # The usage includes the file cache, which can be dropped unless it is mapped or shared.
                held_bytes = max(stat.get(names.mapped_key, 0), stat.get(names.shared_key, 0))
                droppable_bytes = max(0, stat.get(names.cache_key, 0) - held_bytes)
                yield limit_bytes - used_bytes + droppable_bytes


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yields the folder of this process's cgroup and of all above it, any of which may have a limit."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _read_figures(path: Path) -> dict[str, int]:
    """Returns the figures in a file of `NAME NUMBER` lines, or none if it can't be read."""
    try:
        return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError, IndexError):
        return {}
