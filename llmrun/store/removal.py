"""What `llmrun rm` deletes."""

from dataclasses import dataclass
from pathlib import Path

from llmrun.errors import ModelError
from llmrun.store.downloads import Download, claimed, delete_file
from llmrun.store.quants import quant_of
from llmrun.store.records import own_path, records
from llmrun.store.references import Source, parse


@dataclass(frozen=True)
class Removal:
    own_files: list[Path]
    downloads: list[Download]
    foreign: list[Path]  # files of the model that stay, because another program downloaded them

    def carry_out(self) -> int:
        """The bytes freed. The record goes last, so that a removal that fails can be repeated."""
        return sum(each.delete() for each in self.downloads) + sum(map(delete_file, self.own_files))


def removal(reference: str) -> Removal:
    """Of a model, or of what an unfinished `pull` of it has left. Files that another quant needs stay."""
    source = parse(reference)
    if not isinstance(source, Source):
        raise ModelError(f"{reference} is a file, and rm takes the names that `llmrun ls` shows. Nothing was deleted.")
    record = source.stored()
    needed = {file for other in records() if other != record for file in other.inputs}
    ours = {each.path: each for each in claimed(source.location) if each.path not in needed}
    if record:
        own_files = [own_path(record.reference, suffix) for suffix in (".gguf", ".json")]
        foreign = [Path(file) for file in record.inputs if file not in needed and file not in ours]
        return Removal(own_files, [ours[file] for file in record.inputs if file in ours], foreign)
    unfinished = [
        each for each in ours.values() if not each.name.endswith(".gguf") or source.quant in (None, quant_of(each.name))
    ]
    if not unfinished:
        raise ModelError(f"{reference} is not among the models that `llmrun ls` shows. Nothing was deleted.")
    return Removal([], unfinished, [])
