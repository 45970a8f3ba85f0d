"""This module lists the models that llmrun has fetched or converted.

Each has a JSON file of its own, so that processes don't overwrite each other's records.
"""

import contextlib
import hashlib
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from llmrun.system.paths import data_folder
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1
PROJECTOR_SUFFIX = ".mmproj.gguf"  # of the projector beside a converted model


@dataclass(frozen=True)
class Record:
    """One quant of one model that llmrun has stored. The fields are the keys of its stored JSON."""

    source: str  # OWNER/REPO, or a folder's absolute path
    quant: str
    default: bool  # whether the source's name alone means this quant
    files: list[str]  # the GGUF's shards
    inputs: list[str]  # the files of the Hugging Face cache that it is, or was made from
    fingerprint: str = ""  # of a source folder, to notice that it has changed
    aliases: list[str] = field(default_factory=list)  # other tags that have meant it, as Q4_K_XL for UD-Q4_K_XL

    @property
    def reference(self) -> str:
        return f"{self.source}:{self.quant}"

    @property
    def is_whole(self) -> bool:
        """True if all of its GGUF's files are still there."""
        return all(Path(file).is_file() for file in self.files)

    def save(self) -> None:
        write_json(own_path(self.reference, ".json"), FORMAT_VERSION, asdict(self))


def own_path(reference: str, suffix: str) -> Path:
    """Returns the path of a model's file in llmrun's folder, which it makes. A hash keeps like names apart."""
    folder = models_folder()
    folder.mkdir(parents=True, exist_ok=True)
    readable = re.sub(r"[^\w.-]+", "-", Path(reference).name, flags=re.ASCII)[-80:].lstrip(".")
    return folder / f"{readable}-{digest(reference)[:8]}{suffix}"


def records() -> list[Record]:
    """Returns all records. One that can't be read is skipped, and using its model writes it anew."""
    found = []
    for path in sorted(models_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Record(**read_json(path, FORMAT_VERSION)))
    return found


def digest(text: str) -> str:
    """Returns the SHA-256 of a name or a path, which need not be valid Unicode."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def models_folder() -> Path:
    return data_folder() / "models"
