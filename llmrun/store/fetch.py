"""Gets from a model's name to a GGUF file, fetching and converting the first time."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from llmrun.errors import ModelError
from llmrun.store import downloads
from llmrun.store.convert.bert_config import MODULES, POOLING, wordpiece_options
from llmrun.store.convert.hf_config import read_config, read_object, weight_files
from llmrun.store.convert.tokenizer_kind import tokenizer_kind
from llmrun.store.progress import progress
from llmrun.store.quants import best_quant, conversion_quant, gguf_models, quant_sizes
from llmrun.store.records import Record, own_path
from llmrun.store.references import Source, parse
from llmrun.system import child_process
from llmrun.toolchain import provision

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    _INDEX,
    MODULES,
    POOLING,
)


def fetch_model(reference: str | os.PathLike[str]) -> Path:
    """Needs no network for a model that is on disk."""
    source = parse(reference)
    if isinstance(source, Path):
        return source
    if not (record := on_disk(source)):
        from filelock import FileLock

        try:
            with FileLock(own_path(source.location, ".lock")):
                record = on_disk(source) or (_from_folder(source) if source.is_folder else _from_hub(source))
                record.save()
        except OSError as error:
            raise ModelError(
                f"{source.location} can't be stored: {error}. Set LLMRUN_HOME to use another disk."
            ) from None
    return Path(record.files[0])


def is_at_hand(reference: str | os.PathLike[str]) -> bool:
    """Whether `obtain` has nothing to fetch or convert."""
    source = parse(reference)
    return isinstance(source, Path) or bool(on_disk(source))


def on_disk(source: Source) -> Record | None:
    record = source.stored()
    if not (record and record.is_whole):
        return None
    changed = source.is_folder and _fingerprint(Path(source.location)) not in ("", record.fingerprint)
    return None if changed else record


def _from_folder(source: Source) -> Record:
    folder = Path(source.location)
    read_config(folder, source.location)
    sizes = {file.name: file.stat().st_size for file in folder.glob("*.safetensors")}
    weights = weight_files(folder, sizes, source.location)
    return _convert(source, folder, sum(sizes[name] for name in weights), [], _fingerprint(folder))


def _from_hub(source: Source) -> Record:
    from llmrun.store import hub  # slow to import

    def fetch(names: list[str]) -> list[str]:
        for name in names:
            if not snapshot.has(name):
                downloads.claim(snapshot.repo, name, snapshot.folder / name, snapshot.partial(name))
            hub.fetch(snapshot, name)
        return [str(snapshot.folder / name) for name in names]

    def take() -> Record:
        sizes = {name: file.size for name, file in snapshot.files.items()}
        if quant := gguf_choice(source, sizes):
            models = gguf_models(sizes)
            files = fetch(models[quant])
            return Record(source.location, quant, quant == best_quant(quant_sizes(sizes)), files, files)
        inputs = fetch(["config.json"])
        config = read_config(snapshot.folder, source.location)  # refuses another kind before the large download
        inputs += fetch([name for name in _SMALL_FILES if name in sizes])
        (wordpiece_options if config.get("is_bert") else tokenizer_kind)(
            read_object(snapshot.folder / "tokenizer.json"), source.location
        )
        weights = weight_files(snapshot.folder, sizes, source.location)
        weights_bytes = sum(sizes[name] for name in weights)
        conversion_quant(source.quant, weights_bytes)
        return _convert(source, snapshot.folder, weights_bytes, inputs + fetch(weights))

    try:
        snapshot = hub.latest(source.location)
    except hub.HubUnreachableError as unreachable:
        if not (found := hub.cached(source.location)):
            raise
        snapshot = found
        try:
            return take()
        except ModelError as error:
            raise ModelError(f"{unreachable}\nThe cached copy won't do: {error}") from None
    return take()


def gguf_choice(source: Source, sizes: Mapping[str, int]) -> str | None:
    """The quant to take from a repository with these files, or None where its safetensors are to be converted."""
    models = gguf_models(sizes)
    convertible = "config.json" in sizes and any(name.endswith(".safetensors") for name in sizes)
    if source.quant in models or (models and not (source.quant and convertible)):
        if (quant := source.quant or best_quant(quant_sizes(sizes))) not in models:
            raise ModelError(f"{source.location} has no {quant}. It has: {', '.join(sorted(models))}.")
        return quant
    if not convertible:
        raise ModelError(
            f"{source.location} holds neither a whole GGUF model nor safetensors with a config.json. "
            "Look on huggingface.co for a GGUF of it."
        )
    return None


def _convert(source: Source, folder: Path, weights_bytes: int, inputs: list[str], fingerprint: str = "") -> Record:
    # Vectors are stored and compared later, so they should be the reference's.
    usual = "F16" if read_config(folder, source.location).get("is_bert") else conversion_quant(None, weights_bytes)
    quant = conversion_quant(source.quant or usual, weights_bytes)
    target = own_path(f"{source.location}:{quant}", ".gguf")
    scratch = [target.with_suffix(suffix) for suffix in (".unquantised", ".unfinished")]
    provision.ensure()  # before the progress bar
    try:
        with progress(f"Converting {Path(source.location).name} to {quant}") as show:
            child_process.call(
                "llmrun.store.convert.converter", "converts the model", (folder, source.location, quant, *scratch), show
            )
        scratch[1].replace(target)
    finally:
        for path in scratch:
            path.unlink(missing_ok=True)
    return Record(source.location, quant, quant == usual, [str(target)], inputs, fingerprint)


def _fingerprint(folder: Path) -> str:
    """Empty if the weights are gone."""
    if not (weights := sorted(folder.glob("*.safetensors"))):
        return ""
    files = [path for path in (*weights, *(folder / name for name in ("config.json", *_SMALL_FILES))) if path.exists()]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()
