"""The list of models that llmrun has fetched or converted: one JSON file each, so that processes don't collide."""

import contextlib
import hashlib
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from llmrun.files import read_json, write_json
from llmrun.folders import data_folder

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    source: str  # OWNER/REPO, or a folder's absolute path
    quant: str
    default: bool  # whether the source's name alone means this quant
    files: list[str]  # the GGUF's shards
    inputs: list[str]  # the files of the Hugging Face cache that it is, or was made from
    fingerprint: str = ""  # of a source folder, to notice that it has changed

    @property
    def reference(self) -> str:
        return f"{self.source}:{self.quant}"

    @property
    def is_whole(self) -> bool:
        return all(Path(file).is_file() for file in self.files)

    def save(self) -> None:
        write_json(own_path(self.reference, ".json"), FORMAT_VERSION, asdict(self))


def own_path(reference: str, suffix: str) -> Path:
    """Where llmrun keeps a file that belongs to a model."""
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
    readable = re.sub(r"[^\w.-]+", "-", Path(reference).name, flags=re.ASCII)[-80:].lstrip(".")
    return folder / f"{readable}-{_digest(reference)[:8]}{suffix}"


def records() -> list[Record]:
    """A record that can't be read is skipped; using its model writes it anew."""
    found = []
    for path in sorted(_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Record(**read_json(path, FORMAT_VERSION)))
    return found


def mark_downloaded(path: Path) -> None:
    """The Hugging Face cache is shared with other programs, so `remove` deletes only what llmrun put there."""
    marker = _marker(path)
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def remove(record: Record) -> tuple[int, list[Path]]:
    """The bytes freed, and the files that were left because they aren't llmrun's."""
    needed = {file for other in records() if other.reference != record.reference for file in other.inputs}
    inputs = [Path(file) for file in record.inputs if file not in needed]
    foreign = [path for path in inputs if path.exists() and not _marker(path).exists()]
    freed = sum(_delete_cached(path) for path in inputs if _marker(path).exists())
    freed += sum(_delete(own_path(record.reference, suffix)) for suffix in (".gguf", ".json"))
    return freed, foreign


def _delete_cached(path: Path) -> int:
    """A snapshot's file is a link to a blob, which other snapshots may share."""
    blob = path.resolve()
    freed = _delete(path)
    snapshots = next((folder for folder in path.parents if folder.name == "snapshots"), None)
    if snapshots and blob.parent == (snapshots.parent / "blobs").resolve():
        freed += 0 if any(other.resolve() == blob for other in snapshots.rglob("*")) else _delete(blob)
    _marker(path).unlink()
    return freed


def _delete(path: Path) -> int:
    size = path.stat().st_size if path.is_file() and not path.is_symlink() else 0
    path.unlink(missing_ok=True)
    return size


def _marker(path: Path) -> Path:
    return _folder() / "downloaded" / _digest(str(path))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _folder() -> Path:
    return data_folder() / "models"
