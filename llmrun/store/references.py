"""What a model's name means."""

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


@dataclass(frozen=True)
class Source:
    """Something to fetch or convert: a repository, or a folder of safetensors."""

    location: str
    quant: str | None
    is_folder: bool = False

    def stored(self) -> Record | None:
        for record in records():
            if record.source == self.location and (record.quant == self.quant if self.quant else record.default):
                return record
        return None


def parse(reference: str | os.PathLike[str]) -> Path | Source:
    """A path is a GGUF file. What is on disk wins over a repository of the same name."""
    if not isinstance(reference, str | os.PathLike) or not (text := os.fspath(reference)) or "\0" in text:
        raise ArgumentError(f"A model is a path, OWNER/REPO or a name from `llmrun ls`, not {checks.brief(reference)}.")
    if found := _on_disk(text, None) or _in_catalogue(text, None):
        return found
    name, _, suffix = text.rpartition(":")
    quant = suffix.upper()
    if name and QUANT.fullmatch(quant) and (found := _on_disk(name, quant) or _in_catalogue(name, quant)):
        return found
    stored = records()
    for record in stored:
        if text == record.reference:  # it outlives the folder that it was made from
            return Source(record.source, record.quant, Path(record.source).is_absolute())
    match = re.fullmatch(
        r"(?:https://)?(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)/?(?::([\w.-]+))?", text, re.ASCII
    )
    if match and not text.endswith(".gguf") and isinstance(reference, str):
        return Source(match[1], match[2].upper() if match[2] else None)
    if "/" in text or os.sep in text or text.endswith(".gguf"):
        raise ModelError(f"There is no file or folder {text}. Check the path.")
    known = [*catalogue().entries, *(record.reference for record in stored)]
    raise ModelError(
        f"There is no model {text!r}.{did_you_mean(text, known)} Give a path, OWNER/REPO, or a name from "
        "`llmrun ls --all`."
    )


def name_of(record: Record) -> str:
    """The shortest name that `parse` takes for it."""
    for name, entry in catalogue().entries.items():
        if (entry.repo, entry.quant) == (record.source, record.quant):
            return name
    return record.reference


def short_name(reference: str | os.PathLike[str]) -> str:
    """What to call a model in an API, where a path would tell clients about this machine's folders."""
    source, text = parse(reference), os.fspath(reference)
    if isinstance(source, Path):
        return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", source.name)
    return Path(source.location).name if source.is_folder else text


def _in_catalogue(name: str, quant: str | None) -> Source | None:
    entry = catalogue().entries.get(name.lower())
    return Source(entry.repo, quant or entry.quant) if entry else None


def _on_disk(text: str, quant: str | None) -> Path | Source | None:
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
