"""This module reads, writes, bounds and deletes the files of the prefix cache on disk.

Each model file has a folder. An entry there is an uncompressed ZIP file, so each of its members has a checksum.
"""

import contextlib
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path

from llmrun.store.records import digest
from llmrun.system.paths import cache_folder

_VERSION = "v1"
_SUFFIX = ".zip"
_MOST_OF_FREE_DISK = 0.5


def folder_of(model: Path) -> Path:
    """Returns the folder with the entries of the model whose first file this is. It may not exist."""
    return _root() / digest(os.path.realpath(model))[:16]


def entries_in(folder: Path, identity: str) -> list[Path]:
    """Returns the entries that were written under that identity."""
    return sorted(folder.glob(f"{identity}-*{_SUFFIX}"))


def path_of(folder: Path, identity: str, name: str) -> Path:
    return folder / f"{identity}-{name}{_SUFFIX}"


def read_members(path: Path, *names: str) -> list[bytes] | None:
    """Returns some members of an entry. One that is damaged is deleted, and like one that is gone gives None."""
    try:
        with zipfile.ZipFile(path) as file:
            return [file.read(name) for name in names]
    except Exception:  # zipfile has a dozen kinds of error for a damaged file
        delete(path)
        return None


def write(path: Path, members: Mapping[str, bytes | memoryview], most_bytes: int) -> None:
    """Writes an entry whole, or on a full or read-only disk not at all. Older entries of any model make room for it."""
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):
        for folder in (_root().parent, _root(), path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _make_room(sum(map(len, members.values())), most_bytes):
            return
        temporary.touch(0o600, exist_ok=False)
        with zipfile.ZipFile(temporary, "w") as file:
            for name, data in members.items():
                with file.open(name, "w", force_zip64=True) as member:
                    member.write(data)
        temporary.replace(path)
    delete(temporary)


def touch(path: Path) -> None:
    """Makes an entry the most recently used."""
    with contextlib.suppress(OSError):
        os.utime(path)


def delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def forget_prefixes(model: Path) -> None:
    """Deletes all entries of a model, with whatever options they were made."""
    shutil.rmtree(folder_of(model), ignore_errors=True)


def _make_room(size_bytes: int, most_bytes: int) -> bool:
    """Deletes the least recently used files until that many more bytes fit. If they never would, it deletes none."""
    files = []
    for path in _root().glob("*/*"):
        with contextlib.suppress(OSError):  # another process has just deleted it
            stat = path.stat()
            files.append((stat.st_mtime_ns, stat.st_size, path))
    used_bytes = sum(size for _, size, _ in files)
    limit_bytes = min(most_bytes, _MOST_OF_FREE_DISK * (used_bytes + shutil.disk_usage(_root()).free))
    if size_bytes > limit_bytes:
        return False
    for _, size, path in sorted(files):
        if used_bytes + size_bytes <= limit_bytes:
            break
        delete(path)
        used_bytes -= size
    return True


def _root() -> Path:
    return cache_folder() / "prefixes" / _VERSION
