"""This module parses a reference to a model: a path, OWNER/REPO[:QUANT], or a name from the catalogue."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from llmrun.config import checks
from llmrun.errors import ArgumentError, ModelError, did_you_mean
from llmrun.store.catalogue import catalogue
from llmrun.store.gguf_header import shard_names
from llmrun.store.gguf_kinds import candidate_sizes
from llmrun.store.model_files import gguf_models, matching_tag, plainest_of, whole_models
from llmrun.store.quants import QUANT, named_quant
from llmrun.store.records import Record, records

# OWNER/REPO[:QUANT] may also be written as the repository's URL.
_REPO = re.compile(
    r"(?:https://)?(?:(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)/?(?::(?P<quant>[\w.-]+))?", re.ASCII
)
_DEFAULT_TAG = "LATEST"  # as in Ollama


@dataclass(frozen=True)
class Source:
    """A model that must be fetched or converted before it can run: a repository, or a folder of safetensors."""

    location: str  # OWNER/REPO, or the folder's absolute path
    quant: str | None  # None means the default one.
    is_folder: bool = False

    @classmethod
    def of(cls, record: Record) -> "Source":
        return cls(record.source, record.quant, is_folder=Path(record.source).is_absolute())

    def stored(self) -> Record | None:
        """Returns the record of llmrun's copy, if it has made one. Its files may have gone since."""
        own = [record for record in records() if record.source == self.location]
        if not self.quant:
            return next((record for record in own if record.default), None)
        exact = (record for record in own if record.quant == self.quant)
        aliased = (record for record in own if self.quant in record.aliases)
        return next(exact, None) or next(aliased, None)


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
    # After a bare word, any other tag is part of a name such as Ollama's.
    is_bare_word = not any(separator in name for separator in (":", "/", os.sep))
    ends_in_quant = QUANT.fullmatch(quant) or (not is_bare_word and named_quant(f"{quant}.gguf"))
    if name and ends_in_quant and (found := _find_local(name, quant)):
        return found
    stored = records()
    for record in stored:
        if text == record.reference:  # A converted model outlives the folder that it was made from.
            return Source.of(record)
    if isinstance(reference, str) and (source := in_repo(text)):
        return source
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
        if entry.repo == record.source and Source(entry.repo, entry.quant).stored() == record:
            return name
    return record.reference


def absolute_if_path(reference: str) -> str:
    """Returns a reference that means the same from another working folder. A name stays as it is."""
    return os.path.abspath(reference) if os.path.exists(reference) else reference  # noqa: PTH100, PTH110


def short_name(reference: str | os.PathLike[str]) -> str:
    """Returns a model's name for an API, where a path would tell clients about this machine's folders."""
    source = parse(reference)
    if isinstance(source, Path):
        return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", source.name)
    return Path(source.location).name if source.is_folder else os.fspath(reference)


def in_catalogue(name: str, quant: str | None) -> Source | None:
    """Returns the source of the catalogue's entry of that name, if there is one. `quant` replaces the entry's."""
    entry = catalogue().entries.get(name.lower())
    return Source(entry.repo, quant or entry.quant) if entry else None


def in_repo(text: str) -> Source | None:
    """Returns the source that OWNER/REPO[:QUANT] names, or None for a text of another form."""
    match = _REPO.fullmatch(text)
    if not match or text.endswith(".gguf"):
        return None
    tag = (match["quant"] or _DEFAULT_TAG).upper()
    return Source(match["repo"], None if tag == _DEFAULT_TAG else tag)


def _find_local(name: str, quant: str | None) -> Path | Source | None:
    return _at_path(name, quant) or in_catalogue(name, quant)


def _at_path(text: str, quant: str | None) -> Path | Source | None:
    """Returns the model in a file or folder, or None if neither exists. A folder must hold exactly one match."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown ~user)
    if os.path.isfile(path) and not quant:  # noqa: PTH113 (Path's own raises for a long name)
        return path.absolute()
    if not os.path.isdir(path):  # noqa: PTH112
        return None
    if any(path.glob("*.safetensors")):
        return Source(str(path.resolve()), quant, is_folder=True)
    return _gguf_in_folder(path, quant).absolute()


def _gguf_in_folder(folder: Path, quant: str | None) -> Path:
    """Returns a folder's one model, or that of the quant. In a repository, a split quant has a folder of its own."""
    at_top = _glob(folder, "*.gguf")
    everywhere = at_top + _glob(folder, "*/*.gguf")
    if not everywhere:
        raise ModelError(f"The folder {folder} holds neither .gguf nor .safetensors files. Give a model's own folder.")
    sizes = candidate_sizes(folder, everywhere)
    models = whole_models(sizes)
    if quant:
        for files in ({name: sizes[name] for name in at_top if name in sizes}, sizes):
            paths = {tag: each.path for tag, each in gguf_models(files).items() if each in models}
            if tag := matching_tag(quant, paths):
                return folder / paths[tag]
    else:
        choices = plainest_of([each for each in models if each.path in at_top] or models)
        if len(choices) == 1:
            return folder / choices[0].path
    names = sorted([each.path for each in models] or {shard_names(name)[0] for name in everywhere})
    if not models and len(names) == 1:  # Reading it will say what it is, or which shard it lacks.
        return folder / names[0]
    raise ModelError(f"Give the path of one of the models in {folder}: {', '.join(names)}.")


def _glob(folder: Path, pattern: str) -> list[str]:
    """Leaves out hidden files, such as the ._NAME that macOS puts beside each file on a foreign disk."""
    return [path.relative_to(folder).as_posix() for path in folder.glob(pattern) if not path.name.startswith(".")]
