"""What this machine really has free. ggml calls all of its RAM free, and the system counts mapped models as cache."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroups of versions 2 and 1: the limit, the usage, and the keys of its file cache, mapped files and shared memory.
_CGROUP_NAMES = (
    ("memory.max", "memory.current", "file", "file_mapped", "shmem"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_mapped_file", "total_shmem"),
)


def free_ram_bytes(root: Path = Path("/")) -> int:
    kibibytes = _numbers(root / "proc/meminfo")
    # Shared memory counts as mapped too, and is not among what is available in the first place.
    mapped_bytes = 1024 * max(0, kibibytes.get("Mapped:", 0) - kibibytes.get("Shmem:", 0))
    return max(0, min([psutil.virtual_memory().available - mapped_bytes, *_left_in_cgroups(root)]))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root):
        for limit, usage, cache, mapped, shared in _CGROUP_NAMES:
            with contextlib.suppress(OSError, ValueError):  # no limit is spelt "max"
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = _numbers(folder / "memory.stat")
                yield left + max(0, stat.get(cache, 0) - max(stat.get(mapped, 0), stat.get(shared, 0)))


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's and all above it, any of which may have a limit."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _numbers(path: Path) -> dict[str, int]:
    try:
        return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError, IndexError):
        return {}
