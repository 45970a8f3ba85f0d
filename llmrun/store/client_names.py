"""This module reads a model's name from a server's client as Ollama would, and never takes it for a path."""

import contextlib
import re
from collections.abc import Collection

from llmrun.config.checks import brief
from llmrun.errors import UnknownModelError, did_you_mean
from llmrun.store.catalogue import catalogue
from llmrun.store.quants import QUANT
from llmrun.store.records import records
from llmrun.store.references import Source, in_catalogue, in_repo, name_of

# Ollama fills in its own host, namespace and tag. llmrun's repositories are all on Hugging Face.
_IMPLIED_PARTS = re.compile(
    r"^(https?://)?(registry\.ollama\.ai/)?(library/|(hf|huggingface)\.co/)?|:latest$", re.IGNORECASE
)


def matching_name(name: str, names: Collection[str]) -> str | None:
    """Returns the one of `names` that a client means, or None.

    Case and the implied parts don't count, and any reference to a model that llmrun has stored will do.
    """
    if name in names:
        return name
    spellings = [name]
    with contextlib.suppress(UnknownModelError):
        if record := source_of(name).stored():
            spellings += [name_of(record), record.reference]
    matches = (each for key in map(_key, spellings) for each in names if _key(each) == key)
    return next(matches, None)


def source_of(name: str) -> Source:
    """Returns the stored model, entry of the catalogue or repository of that name, or raises UnknownModelError."""
    short = _IMPLIED_PARTS.sub("", name)
    stored = records()
    for record in stored:
        if short == record.reference:
            return Source.of(record)
    base, _, tag = short.rpartition(":")
    if source := in_catalogue(short, None) or (in_catalogue(base, tag.upper()) if QUANT.fullmatch(tag) else None):
        return source
    if source := in_repo(short):
        # The hub ignores case too, and would send the same files again under the other spelling.
        same = (record.source for record in stored if record.source.casefold() == source.location.casefold())
        return Source(next(same, source.location), source.quant)
    raise UnknownModelError(
        f"llmrun knows no model {brief(name)}.{did_you_mean(short, catalogue().entries)} It doesn't use Ollama's "
        "registry. Give hf.co/OWNER/REPO[:QUANT], or a name from `llmrun ls --all`."
    )


def _key(name: str) -> str:
    return _IMPLIED_PARTS.sub("", name).casefold()
