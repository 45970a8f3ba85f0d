"""This module parses a reference to a model: a path, OWNER/REPO[:QUANT], or a name from the catalogue."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from llmrun.config import checks
from llmrun.errors import ArgumentError, ModelError, did_you_mean
from llmrun.store.catalogue import catalogue
from llmrun.store.gguf_header import shard_names
from llmrun.store.quants import QUANT, gguf_models
from llmrun.store.records import Record, records

# OWNER/REPO[:QUANT] may also be written as the repository's URL.
_REPO = re.compile(
    r"(?:https://)?(?:(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)/?(?::(?P<quant>[\w.-]+))?", re.ASCII
)


@dataclass(frozen=True)
class Source:
    """A model that must be fetched or converted before it can run: a repository, or a folder of safetensors."""

    location: str  # OWNER/REPO, or the folder's absolute path
    quant: str | None  # None means the default one.
    is_folder: bool = False

    def stored(self) -> Record | None:
        """Returns the record of llmrun's copy, if it has made one. Its files may have gone since."""
        for record in records():
            is_that_quant = record.quant == self.quant if self.quant else record.default
            if record.source == self.location and is_that_quant:
                return record
        return None


def parse(reference: str | os.PathLike[str]) -> Path | Source:
    """Returns a GGUF's absolute path, or the source to get one from. It uses no network.

    What is on disk wins over the catalogue, and that over a repository of the same name. Raises ModelError for a
    reference that can be none of them.
    """
    text = os.fspath(reference) if isinstance(reference, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise ArgumentError(f"A model is a path, OWNER/REPO or a name from `llmrun ls`, not {checks.brief(reference)}.")
    if found := _find_local(text, quant=None):
        return found
    name, _, suffix = text.rpartition(":")
    quant = suffix.upper()
    ends_in_quant = bool(name and QUANT.fullmatch(quant))
    if ends_in_quant and (found := _find_local(name, quant)):
        return found
    stored = records()
    for record in stored:
        if text == record.reference:  # A converted model outlives the folder that it was made from.
            return Source(record.source, record.quant, is_folder=Path(record.source).is_absolute())
    match = _REPO.fullmatch(text)
    if match and not text.endswith(".gguf") and isinstance(reference, str):
        return Source(match["repo"], match["quant"].upper() if match["quant"] else None)
    if "/" in text or os.sep in text or text.endswith(".gguf"):
        raise ModelError(f"There is no file or folder {text}. Check the path.")
    known = [*catalogue().entries, *(record.reference for record in stored)]
    raise ModelError(
        f"There is no model {text!r}.{did_you_mean(text, known)} Give a path, OWNER/REPO, or a name from "
        "`llmrun ls --all`."
    )


def name_of(record: Record) -> str:
    """Returns the shortest reference that `parse` takes for a record."""
    for name, entry in catalogue().entries.items():
        if (entry.repo, entry.quant) == (record.source, record.quant):
            return name
    return record.reference


def short_name(reference: str | os.PathLike[str]) -> str:
    """Returns a model's name for an API, where a path would tell clients about this machine's folders."""
    source = parse(reference)
    if isinstance(source, Path):
        return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", source.name)
    return Path(source.location).name if source.is_folder else os.fspath(reference)


def _find_local(name: str, quant: str | None) -> Path | Source | None:
    return _at_path(name, quant) or _in_catalogue(name, quant)


def _in_catalogue(name: str, quant: str | None) -> Source | None:
    entry = catalogue().entries.get(name.lower())
    return Source(entry.repo, quant or entry.quant) if entry else None


def _at_path(text: str, quant: str | None) -> Path | Source | None:
    """Returns the model in a file or folder, or None if neither exists. A folder must hold exactly one match."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown ~user)
    if os.path.isfile(path) and not quant:  # noqa: PTH113 (Path's own raises for a long name)
        return path.absolute()
    if not os.path.isdir(path):  # noqa: PTH112
        return None
    if any(path.glob("*.safetensors")):
        return Source(str(path.resolve()), quant, is_folder=True)
    names = [file.name for file in path.glob("*.gguf")]
    if quant:
        models = {shards[0] for each, shards in gguf_models(names).items() if each == quant}
    else:
        models = {shard_names(name)[0] for name in names}
    if len(models) == 1:
        return (path / models.pop()).absolute()
    if not names:
        raise ModelError(f"The folder {path} holds neither .gguf nor .safetensors files. Give a model's own folder.")
    raise ModelError(f"Give the path of one of the models in {path}: {', '.join(sorted(names))}.")
