"""This module finds the GGUFs that other programs keep, to be read where they are. Nothing here writes."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmrun.store.gguf_header import stem_of
from llmrun.store.gguf_kinds import candidate_sizes
from llmrun.store.model_files import by_model_name, gguf_models, whole_models
from llmrun.store.quants import named_quant

OLLAMA = "Ollama"

_OLLAMA_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
_BAD_JSON_ERRORS = (OSError, ValueError, KeyError, TypeError, RuntimeError)  # The last includes RecursionError.


@dataclass(frozen=True)
class ExternalModel:
    """A model in the folders of LM Studio, Ollama or the Hugging Face cache, or in a --models-dir."""

    names: tuple[str, ...]  # in order of preference, since another model may have taken the first
    files: tuple[Path, ...]  # its shards
    quant: str
    origin: str  # the program whose folder it is in
    repo: str = ""  # on Hugging Face
    projector: Path | None = None  # that Ollama's manifest names


def external_models(folders: Iterable[Path]) -> Iterator[ExternalModel]:
    """Yields the models of other programs, and then those in `folders`. Whatever can't be read is skipped."""
    yield from _in_lm_studio()
    yield from _in_hub_cache()
    yield from _in_ollama()
    for folder in folders:
        yield from _in_folder(folder)


def ollama_names(blob: Path) -> list[str]:
    """Returns the names under which Ollama keeps a file."""
    return [model.names[0] for model in _in_ollama() if model.files[0].name == Path(os.path.realpath(blob)).name]


def ollama_projector(blob: Path) -> Path | None:
    """Returns the projector that Ollama keeps for a model's file, if it is one of Ollama's and has one."""
    name = Path(os.path.realpath(blob)).name
    models = _in_ollama() if name.startswith("sha256-") else ()
    return next((model.projector for model in models if model.projector and model.files[0].name == name), None)


def _in_lm_studio() -> Iterator[ExternalModel]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with contextlib.suppress(OSError, ValueError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8").strip()))
    folders = [home / "models" for home in homes]
    for home in homes:
        with contextlib.suppress(*_BAD_JSON_ERRORS):
            folders.insert(0, Path(_json(home / "settings.json")["downloadsFolder"]).expanduser())
    for folder in dict.fromkeys(folders):
        for repo in _glob(folder, "*/*"):
            yield from _in_repo(repo, f"{repo.parent.name}/{repo.name}", "LM Studio")


def _in_hub_cache() -> Iterator[ExternalModel]:
    """Finds the cache by huggingface_hub's rules, since importing that takes too long."""
    env = os.environ
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or Path(home) / "hub"
    for repo in _glob(Path(os.path.expanduser(cache)), "models--*--*"):  # noqa: PTH111
        snapshots = _glob(repo, "snapshots/*")
        with contextlib.suppress(OSError, ValueError):
            main = (repo / "refs/main").read_text().strip()
            snapshots.sort(key=lambda each: each.name != main)  # The current one comes first, and gets the name.
        _, owner, name = repo.name.split("--", 2)
        for snapshot in snapshots:
            yield from _in_repo(snapshot, f"{owner}/{name}", "Hugging Face cache")


def _in_ollama() -> Iterator[ExternalModel]:
    if configured := os.environ.get("OLLAMA_MODELS"):
        folders = [Path(configured)]
    else:
        folders = [Path.home() / ".ollama/models", _OLLAMA_SERVICE_FOLDER]
    for folder in folders:
        for manifest in _glob(folder, "manifests/*/*/*/*"):
            with contextlib.suppress(*_BAD_JSON_ERRORS):
                yield from _in_manifest(folder, manifest)


def _in_manifest(folder: Path, path: Path) -> Iterator[ExternalModel]:
    """Yields the GGUF that an Ollama manifest names. Its template, system prompt and adapters are not used."""

    def blob(layer: dict[str, str]) -> Path:
        if not re.fullmatch(r"sha256:\w+", layer["digest"]):
            raise ValueError
        return folder / "blobs" / layer["digest"].replace(":", "-")

    manifest = _json(path)

    def blobs(kind: str) -> list[Path]:
        media_type = f"application/vnd.ollama.image.{kind}"
        return [blob(each) for each in manifest["layers"] if each["mediaType"] == media_type]

    files = blobs("model")
    quant = ""
    with contextlib.suppress(*_BAD_JSON_ERRORS):
        quant = str(_json(blob(manifest["config"]))["file_type"])
    registry, namespace, model, tag = path.parts[-4:]
    name = f"{registry}/{namespace}/{model}:{tag}".removeprefix("registry.ollama.ai/").removeprefix("library/")
    if len(files) == 1 and files[0].is_file():
        projector = next(iter(blobs("projector")), None)
        yield ExternalModel((name, f"ollama/{name}"), tuple(files), quant, OLLAMA, projector=projector)


def _in_repo(folder: Path, repo: str, origin: str) -> Iterator[ExternalModel]:
    for tag, model in gguf_models(candidate_sizes(folder, _ggufs(folder))).items():
        files = tuple(folder / each for each in model.shards)
        yield ExternalModel((f"{repo}:{tag}",), files, model.quant, origin, repo)


def _in_folder(folder: Path) -> Iterator[ExternalModel]:
    sizes = candidate_sizes(folder, _ggufs(folder))
    groups = ({name: sizes[name] for name in group} for group in by_model_name(sizes))
    models = {model.path: model for group in groups for model in whole_models(group)}
    by_stem = {stem_of(name): models[name] for name in sizes if name in models}  # It may be there whole and split.
    for stem, model in by_stem.items():
        names = (stem.rpartition("/")[2], f"{folder.name}/{stem}", str(folder / model.path))
        files = tuple(folder / each for each in model.shards)
        yield ExternalModel(names, files, named_quant(model.path), "--models-dir")


def _ggufs(folder: Path) -> list[str]:
    """Returns the relative paths of the GGUFs under a folder, at any depth and through links."""
    found = []
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # Links may form a loop.
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        paths = (Path(parent, name) for name in sorted(files) if name.lower().endswith(".gguf") and name[0] != ".")
        found += [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]  # noqa: PTH113
    return found


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except (OSError, ValueError):
        return []


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())
