"""This module records which files of the Hugging Face cache llmrun has downloaded.

Other programs share that cache, so no other file in it may be deleted.
"""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path

from llmrun.store.records import digest, models_folder
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Download:
    """A file that llmrun has downloaded, or has started to. The fields are the keys of its stored JSON."""

    repo: str
    name: str  # in the repository
    path: str  # in a snapshot
    partial: str | None  # where a large file lies until it is whole

    def delete(self) -> int:
        """Deletes the file, any partial download of it, and this record. Returns the bytes freed."""
        path = Path(self.path)
        blob = path.resolve()  # A snapshot's file is a link to a blob, which other snapshots may share.
        freed_bytes = delete_file(path)
        if self.partial:
            freed_bytes += delete_file(Path(self.partial))
        snapshots = path.parents[len(Path(self.name).parts)]
        is_blob = blob.parent == (snapshots.parent / "blobs").resolve()
        if is_blob and not any(other.resolve() == blob for other in snapshots.rglob("*")):
            freed_bytes += delete_file(blob)
        _claim_path(self.path).unlink()
        return freed_bytes


def claim(repo: str, name: str, path: Path, partial: Path | None) -> None:
    """Records a file as llmrun's. Call it before the download, so that one that never ends can be deleted too."""
    _folder().mkdir(parents=True, exist_ok=True)
    download = Download(repo, name, str(path), str(partial) if partial else None)
    write_json(_claim_path(download.path), FORMAT_VERSION, asdict(download))


def claimed(repo: str) -> list[Download]:
    """Returns llmrun's downloads from a repository. A record that can't be read is skipped."""
    found = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Download(**read_json(path, FORMAT_VERSION)))
    return [download for download in found if download.repo == repo]


def delete_file(path: Path) -> int:
    """Deletes a file or a link if it exists, and returns the bytes freed."""
    size_bytes = path.stat().st_size if path.is_file() and not path.is_symlink() else 0
    path.unlink(missing_ok=True)
    return size_bytes


def _claim_path(path: str) -> Path:
    return _folder() / f"{digest(path)}.json"


def _folder() -> Path:
    return models_folder() / "downloads"
