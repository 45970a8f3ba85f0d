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
from llmrun.store.quants import gguf_models, named_quant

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


def external_models(folders: Iterable[Path]) -> Iterator[ExternalModel]:
    """Yields the models of other programs, and then those in `folders`. Whatever can't be read is skipped."""
    yield from _in_lm_studio()
    yield from _in_hub_cache()
    yield from _in_ollama()
    for folder in folders:
        yield from _in_folder(folder)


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
    files = [blob(each) for each in manifest["layers"] if each["mediaType"] == "application/vnd.ollama.image.model"]
    quant = ""
    with contextlib.suppress(*_BAD_JSON_ERRORS):
        quant = str(_json(blob(manifest["config"]))["file_type"])
    registry, namespace, model, tag = path.parts[-4:]
    name = f"{registry}/{namespace}/{model}:{tag}".removeprefix("registry.ollama.ai/").removeprefix("library/")
    if len(files) == 1 and files[0].is_file():
        yield ExternalModel((name, f"ollama/{name}"), tuple(files), quant, OLLAMA)


def _in_repo(folder: Path, repo: str, origin: str) -> Iterator[ExternalModel]:
    for quant, shards in gguf_models(_ggufs(folder)).items():
        yield ExternalModel((f"{repo}:{quant}",), tuple(folder / each for each in shards), quant, origin, repo)


def _in_folder(folder: Path) -> Iterator[ExternalModel]:
    models: dict[str, list[str]] = {}
    for name in _ggufs(folder):
        models.setdefault(stem_of(name), []).append(name)
    for stem, files in models.items():
        for shards in gguf_models(files).values():
            names = (stem.rpartition("/")[2], f"{folder.name}/{stem}", str(folder / shards[0]))
            yield ExternalModel(names, tuple(folder / each for each in shards), named_quant(shards[0]), "--models-dir")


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
