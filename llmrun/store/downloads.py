"""Which files of the Hugging Face cache are llmrun's. Other programs share that cache, so no other may be deleted."""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path

from llmrun.store.records import digest, models_folder
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Download:
    repo: str
    name: str
    path: str  # in a snapshot
    partial: str | None

    def delete(self) -> int:
        """The bytes freed. A snapshot's file is a link to a blob, which other snapshots may share."""
        path = Path(self.path)
        blob = path.resolve()
        freed = delete_file(path) + (delete_file(Path(self.partial)) if self.partial else 0)
        snapshots = path.parents[len(Path(self.name).parts)]
        if blob.parent == (snapshots.parent / "blobs").resolve():
            freed += 0 if any(other.resolve() == blob for other in snapshots.rglob("*")) else delete_file(blob)
        _claim_path(self.path).unlink()
        return freed


def claim(repo: str, name: str, path: Path, partial: Path | None) -> None:
    """Before the download starts, so that one that never ends can be deleted too."""
    _folder().mkdir(parents=True, exist_ok=True)
    download = Download(repo, name, str(path), str(partial) if partial else None)
    write_json(_claim_path(download.path), FORMAT_VERSION, asdict(download))


def claimed(repo: str) -> list[Download]:
    found = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Download(**read_json(path, FORMAT_VERSION)))
    return [download for download in found if download.repo == repo]


def delete_file(path: Path) -> int:
    size = path.stat().st_size if path.is_file() and not path.is_symlink() else 0
    path.unlink(missing_ok=True)
    return size


def _claim_path(path: str) -> Path:
    return _folder() / f"{digest(path)}.json"


def _folder() -> Path:
    return models_folder() / "downloads"
