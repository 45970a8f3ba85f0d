"""This module gets from a model's reference to a GGUF file. The first time, it downloads or converts the model."""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llmrun.errors import ModelError
from llmrun.store import downloads
from llmrun.store.catalogue import catalogue
from llmrun.store.convert.bert_config import MODULES, POOLING, wordpiece_options
from llmrun.store.convert.hf_config import PREPROCESSOR, WEIGHTS_INDEX, read_config, read_object, weight_files
from llmrun.store.convert.job import ConversionJob
from llmrun.store.convert.tokenizer_kind import tokenizer_kind
from llmrun.store.gguf_kinds import peek_header
from llmrun.store.heads import has_own_head, head_in_repository, is_head_for
from llmrun.store.model_files import gguf_models, matching_tag
from llmrun.store.projectors import projector_in_repository
from llmrun.store.quants import conversion_quant
from llmrun.store.records import PROJECTOR_SUFFIX, Record, own_path
from llmrun.store.references import Source, parse
from llmrun.system import child_process
from llmrun.system.progress import progress
from llmrun.toolchain import provision

if TYPE_CHECKING:
    from llmrun.store.hub import Snapshot

# Conversion reads those of these that a model has, beside its config.json and its weights.
_SMALL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    WEIGHTS_INDEX,
    MODULES,
    POOLING,
    PREPROCESSOR,
)

_log = logging.getLogger("llmrun")


def fetch_model(reference: str | os.PathLike[str], with_projector: bool = True) -> Path:
    """Returns the path of the model's GGUF. A model that is on disk needs no network, and is not updated."""
    source = parse(reference)
    return source if isinstance(source, Path) else fetch_source(source, with_projector)


def fetch_source(source: Source, with_projector: bool = True) -> Path:
    """Does what `fetch_model` does, for a reference that has been parsed."""
    record = on_disk(source) or _fetch_under_lock(source, with_projector)
    return Path(record.files[0])


def fetch_missing_companions(reference: str | os.PathLike[str]) -> None:
    """Downloads the draft head and the projector that a stored model lacks, if the hub can be reached and has them."""
    from llmrun.store import hub

    source = parse(reference)
    record = None if isinstance(source, Path) else on_disk(source)
    if not record or record.files[0] not in record.inputs:  # It was converted.
        return
    with contextlib.suppress(ModelError, OSError):
        snapshot = hub.latest(record.source)
        model = Path(record.files[0])
        if model.is_relative_to(snapshot.folder):  # A later commit's files would not lie beside the model.
            name = model.relative_to(snapshot.folder).as_posix()
            inputs = record.inputs + _download_head(snapshot, name) + _download_projector(snapshot, name)
            replace(record, inputs=list(dict.fromkeys(inputs))).save()


def is_on_disk(reference: str | os.PathLike[str]) -> bool:
    """True if `fetch_model` has nothing to download or convert."""
    return path_on_disk(reference) is not None


def path_on_disk(reference: str | os.PathLike[str]) -> Path | None:
    """Returns what `fetch_model` would, or None if it would have to download or convert."""
    source = parse(reference)
    if isinstance(source, Path):
        return source
    record = on_disk(source)
    return Path(record.files[0]) if record else None


def on_disk(source: Source) -> Record | None:
    """Returns the model's record, unless its files are gone or the folder that it was converted from has changed."""
    record = source.stored()
    if not record or not record.is_whole:
        return None
    if source.is_folder:
        fingerprint = _fingerprint(Path(source.location))
        if fingerprint and fingerprint != record.fingerprint:
            return None
    return record


def gguf_choice(source: Source, sizes: Mapping[str, int]) -> str | None:
    """Returns the tag to take from a repository with these files, or None if its safetensors are to be converted.

    Raises ModelError if the repository has neither.
    """
    models = gguf_models(sizes)
    if models and not source.quant:
        return next(iter(models))
    if source.quant and (tag := matching_tag(source.quant, {tag: each.path for tag, each in models.items()})):
        return tag
    if "config.json" in sizes and any(name.endswith(".safetensors") for name in sizes):
        return None
    if models:
        raise ModelError(f"{source.location} has no {source.quant}. It has: {', '.join(sorted(models))}.")
    raise ModelError(
        f"{source.location} holds neither a whole GGUF model nor safetensors with a config.json. "
        "Look on huggingface.co for a GGUF of it."
    )


def published_snapshot(source: Source) -> "Snapshot | None":
    """Returns the files of a repository that has the quant which would otherwise be converted, if one can be had."""
    from llmrun.store import hub

    repo = catalogue().published_for(source.location) if source.quant else None
    if not repo:
        return None
    with contextlib.suppress(ModelError):
        try:
            snapshot: Snapshot | None = hub.latest(repo)
        except hub.HubUnreachableError:
            snapshot = hub.cached(repo)
        if snapshot and gguf_choice(source, snapshot.sizes):
            return snapshot
    return None


def _fetch_under_lock(source: Source, with_projector: bool) -> Record:
    from filelock import FileLock

    try:
        with FileLock(own_path(source.location, ".lock")):
            record = on_disk(source)  # Another process may have fetched it while this one waited.
            if not record:
                record = _from_folder(source) if source.is_folder else _from_hub(source, with_projector)
            record.save()
    except OSError as error:
        raise ModelError(f"{source.location} can't be stored: {error}. Set LLMRUN_HOME to use another disk.") from None
    return record


def _from_folder(source: Source) -> Record:
    folder = Path(source.location)
    read_config(folder, source.location)  # This refuses an architecture that can't be converted.
    sizes = {file.name: file.stat().st_size for file in folder.glob("*.safetensors")}
    weights_bytes = sum(sizes[name] for name in weight_files(folder, sizes, source.location))
    return _convert(source, folder, weights_bytes, inputs=[], fingerprint=_fingerprint(folder))


def _from_hub(source: Source, with_projector: bool) -> Record:
    """Takes the model from the repository's latest commit, or from the cache if the hub can't be reached."""
    from llmrun.store import hub  # It is slow to import.

    if published := published_snapshot(source):
        try:
            return _from_snapshot(source, published, with_projector)
        except ModelError as error:
            partials = filter(None, map(published.partial, published.files))
            if any(each.exists() and each.stat().st_size for each in partials):
                raise  # The download will resume, where the safetensors would start from nothing.
            _log.warning("%s\nConverting %s instead.", error, source.location)
    try:
        snapshot = hub.latest(source.location)
    except hub.HubUnreachableError as unreachable:
        cached = hub.cached(source.location)
        if not cached:
            raise
        try:
            return _from_snapshot(source, cached, with_projector)
        except ModelError as error:
            raise ModelError(f"{unreachable}\nThe cached copy won't do: {error}") from None
    return _from_snapshot(source, snapshot, with_projector)


def _from_snapshot(source: Source, snapshot: "Snapshot", with_projector: bool) -> Record:
    sizes = snapshot.sizes
    if tag := gguf_choice(source, sizes):
        return _from_gguf(source, snapshot, tag, with_projector)

    # The configuration, the tokenizer and the quant are each checked before the large download.
    inputs = _download(snapshot, ["config.json"])
    config = read_config(snapshot.folder, source.location)
    inputs += _download(snapshot, [name for name in _SMALL_FILES if name in sizes])
    tokenizer = read_object(snapshot.folder / "tokenizer.json")
    if config.get("is_bert"):
        wordpiece_options(tokenizer, source.location)
    else:
        tokenizer_kind(tokenizer, source.location)
    weights = weight_files(snapshot.folder, sizes, source.location)
    weights_bytes = sum(sizes[name] for name in weights)
    conversion_quant(source.quant, weights_bytes)

    inputs += _download(snapshot, weights)
    return _convert(source, snapshot.folder, weights_bytes, inputs)


def _from_gguf(source: Source, snapshot: "Snapshot", tag: str, with_projector: bool) -> Record:
    """Downloads the model of that tag. Names that meant it before go on meaning it."""
    models = gguf_models(snapshot.sizes)
    files = _download(snapshot, list(models[tag].shards))
    # A published GGUF stands in for a conversion, so the safetensors' name alone keeps its meaning.
    entry = catalogue().entry_for(source.location) if snapshot.repo != source.location else None
    is_default = tag == (entry.quant if entry else next(iter(models)))
    aliases = {source.quant or tag}
    if earlier := Source(source.location, tag).stored():
        is_default = is_default or earlier.default
        aliases.update(earlier.aliases)
    inputs = files + _download_head(snapshot, models[tag].path)
    if with_projector:
        inputs += _download_projector(snapshot, models[tag].path)
    return Record(source.location, tag, is_default, files=files, inputs=inputs, aliases=sorted(aliases - {tag}))


def _download_head(snapshot: "Snapshot", model: str) -> list[str]:
    """Downloads the repository's draft head, unless the model has one inside. The model runs without it too."""
    from llmrun.store import hub

    names = head_in_repository(snapshot.sizes, model)
    header = peek_header(snapshot.folder / model) if names else None
    if not header or has_own_head(header):
        return []
    try:
        with tempfile.TemporaryDirectory(prefix="llmrun-") as scratch:  # A name doesn't tell whether a head will do.
            head = peek_header(hub.fetch_headers(snapshot, names, Path(scratch)))
        return _download(snapshot, names) if head and is_head_for(head, header) else []
    except ModelError as error:
        _log.warning("%s\nThe model will run without its draft head. `llmrun pull` tries that again.", error)
        return []


def _download_projector(snapshot: "Snapshot", model: str) -> list[str]:
    """Downloads the repository's projector, if it has one. The model runs without it too."""
    try:
        return _download(snapshot, projector_in_repository(snapshot.sizes, model))
    except ModelError as error:
        _log.warning("%s\nThe model will run without its projector for images. `llmrun pull` tries that again.", error)
        return []


def _download(snapshot: "Snapshot", names: list[str]) -> list[str]:
    """Returns the files' paths in the cache. Those that were not there already are recorded as llmrun's."""
    from llmrun.store import hub

    for name in names:
        if not snapshot.has(name):
            downloads.claim(snapshot.repo, name, snapshot.folder / name, snapshot.partial(name))
        hub.fetch(snapshot, name)
    return [str(snapshot.folder / name) for name in names]


def _convert(source: Source, folder: Path, weights_bytes: int, inputs: list[str], fingerprint: str = "") -> Record:
    """Converts the safetensors in a child process. The GGUF appears whole or not at all."""
    is_bert = read_config(folder, source.location).get("is_bert")
    # A BERT is not quantised, since its embeddings are stored and compared later, perhaps with the original model's.
    default_quant = "F16" if is_bert else conversion_quant(None, weights_bytes)
    quant = conversion_quant(source.quant or default_quant, weights_bytes)
    target = own_path(f"{source.location}:{quant}", ".gguf")
    unquantised = target.with_suffix(".unquantised")
    unfinished = target.with_suffix(".unfinished")
    unfinished_projector = target.with_suffix(".unfinished-projector")
    job = ConversionJob(folder, source.location, quant, unquantised, unfinished, unfinished_projector)
    provision.ensure()  # It may print, so it comes before the progress bar.
    try:
        with progress(f"Converting {Path(source.location).name} to {quant}") as show:
            child_process.call("llmrun.store.convert.converter", "converts the model", job, show)
        if unfinished_projector.exists():
            unfinished_projector.replace(target.with_suffix(PROJECTOR_SUFFIX))
        unfinished.replace(target)
    finally:
        unquantised.unlink(missing_ok=True)
        unfinished.unlink(missing_ok=True)
        unfinished_projector.unlink(missing_ok=True)
    is_default = quant == default_quant
    return Record(source.location, quant, is_default, files=[str(target)], inputs=inputs, fingerprint=fingerprint)


def _fingerprint(folder: Path) -> str:
    """Returns a hash of the names, sizes and times of a folder's model files, or nothing if its weights are gone."""
    weights = sorted(folder.glob("*.safetensors"))
    if not weights:
        return ""
    others = [folder / name for name in ("config.json", *_SMALL_FILES)]
    files = [path for path in (*weights, *others) if path.exists()]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()
