"""This module finds a model's projector: beside it on disk, in Ollama's manifest, or among its repository's files."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from llmrun.config.projector import Projector
from llmrun.errors import ModelError
from llmrun.store.external_stores import ollama_projector
from llmrun.store.gguf_header import Header, read_header
from llmrun.store.model_files import files_near, model_name_of
from llmrun.store.projector_headers import projector_of, why_foreign, why_unsuitable
from llmrun.store.quants import named_quant

_WORD = re.compile(r"mmproj|projector", re.IGNORECASE)
_QUANTS = ("Q8_0", "F16", "FP16", "", "BF16")  # the best first. Older processors and GPUs are slow with BF16.

_log = logging.getLogger("llmrun")


class Found(NamedTuple):
    """A model's projector, or else a sentence on why there is none, such as that a file doesn't suit the model."""

    projector: Projector | None = None
    why_none: str = ""


def named_projector(path: Path, model: Header) -> Projector:
    """Describes the projector that the user has named. Raises ModelError if it doesn't suit the model."""
    try:
        header = read_header(path)
    except ModelError as error:
        raise ModelError(f"--mmproj takes a projector's GGUF. {error}") from None
    if reason := why_unsuitable(header, model):
        raise ModelError(f"{path.name} {reason}. Take the one that was published with the model, or omit --mmproj.")
    if reason := why_foreign(header, model):
        _log.warning("%s %s. Unless they were published together, it will misread images.", path.name, reason)
    return projector_of(header)


def find_projector(model: Header) -> Found:
    """Returns the best projector on disk that suits the model."""
    mismatches = []
    for path in _candidates(model.path):
        try:
            header = read_header(path)
        except ModelError as error:
            mismatches.append(str(error))
            continue
        reason = why_unsuitable(header, model) or why_foreign(header, model)
        if not reason:
            return Found(projector_of(header))
        mismatches.append(f"{path.name} {reason}.")
    return Found(why_none=next(iter(mismatches), ""))


def projector_in_repository(sizes: Mapping[str, int], model: str) -> list[str]:
    """Returns the file, if any, of the projector that goes with one of a repository's models, by names alone."""
    return _ranked(sizes, model)[:1]


def _candidates(model: Path) -> list[Path]:
    if blob := ollama_projector(model):
        return [blob]
    paths = files_near(model)
    name = next((name for name, path in paths.items() if path == model), model.name)
    return [paths[each] for each in _ranked(paths, name)]


def _ranked(names: Iterable[str], model: str) -> list[str]:
    """Returns the names that may be the projector's: those named after the model, then the nearest, then by quant.

    One that is named after another model, or that lies in another model's folder, is that model's.
    """
    ggufs = [name for name in names if name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")]
    projectors = [name for name in ggufs if _WORD.search(name) and name != model]
    models = set(ggufs) - set(projectors)
    other_names = {model_name_of(name) for name in models}
    other_folders = {PurePosixPath(name).parent for name in models} - set(PurePosixPath(model).parents)
    ranks = {}
    for name in projectors:
        folder = PurePosixPath(name).parent
        own_name = _WORD.sub("", model_name_of(name))
        is_anothers = own_name in other_names and not model_name_of(model).startswith(own_name)  # as its variants' do
        if not is_anothers and folder not in other_folders:
            quant = named_quant(name)
            preference = _QUANTS.index(quant) if quant in _QUANTS else len(_QUANTS)
            is_namesake = own_name == model_name_of(model)
            is_beside = folder == PurePosixPath(model).parent
            ranks[name] = (not is_namesake, not is_beside, quant != named_quant(model), preference, name)
    return sorted(ranks, key=ranks.__getitem__)
