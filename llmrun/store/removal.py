"""This module works out what `llmrun rm` deletes: only files that llmrun has downloaded or made."""

from dataclasses import dataclass
from pathlib import Path

from llmrun.errors import ModelError
from llmrun.store.catalogue import catalogue
from llmrun.store.downloads import Download, claimed, delete_file
from llmrun.store.model_files import matching_tag
from llmrun.store.prefix_files import forget_prefixes
from llmrun.store.quants import quant_of
from llmrun.store.records import PROJECTOR_SUFFIX, own_path, records
from llmrun.store.references import Source, parse


@dataclass(frozen=True)
class Removal:
    """The files of one model. Nothing is deleted until `delete`."""

    own_files: list[Path]  # a converted GGUF and its projector, and then the record
    downloads: list[Download]
    foreign: list[Path]  # files of the model that stay, because another program downloaded them
    model: Path | None = None  # the GGUF, unless its pull never finished

    def delete(self) -> int:
        """Deletes the files, and returns the bytes freed. The record goes last, so a failure can be retried."""
        if self.model:
            forget_prefixes(self.model)
        freed_bytes = sum(each.delete() for each in self.downloads)
        freed_bytes += sum(delete_file(path) for path in self.own_files)
        return freed_bytes


def removal(reference: str) -> Removal:
    """Returns the removal of a model, or of what an unfinished `pull` of it has left.

    Files that another quant needs stay. Raises ModelError if llmrun has stored nothing of the model.
    """
    source = parse(reference)
    if not isinstance(source, Source):
        raise ModelError(f"{reference} is a file, and rm takes the names that `llmrun ls` shows. Nothing was deleted.")
    if found := removal_of(source):
        return found
    raise ModelError(f"{reference} is not among the models that `llmrun ls` shows. Nothing was deleted.")


def removal_of(source: Source) -> Removal | None:
    """Does what `removal` does for a reference that has been parsed, but returns None if nothing is stored."""
    record = source.stored()
    needed_by_others = {file for other in records() if other != record for file in other.inputs}
    repos = filter(None, (source.location, catalogue().published_for(source.location)))
    deletable = {each.path: each for repo in repos for each in claimed(repo) if each.path not in needed_by_others}
    if record:
        own_files = [own_path(record.reference, suffix) for suffix in (".gguf", PROJECTOR_SUFFIX, ".json")]
        foreign = [Path(file) for file in record.inputs if file not in needed_by_others and file not in deletable]
        downloads = [deletable[file] for file in record.inputs if file in deletable]
        return Removal(own_files, downloads, foreign, Path(record.files[0]))
    unfinished = list(deletable.values())
    if source.quant:
        quant = matching_tag(source.quant, {quant_of(each.name): each.name for each in unfinished})
        unfinished = [each for each in unfinished if not each.name.endswith(".gguf") or quant_of(each.name) == quant]
    return Removal(own_files=[], downloads=unfinished, foreign=[]) if unfinished else None
