"""Finds the GGUFs that other programs keep, to be read where they are. Nothing here writes."""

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
_ODD_JSON = (OSError, ValueError, KeyError, TypeError, RuntimeError)


@dataclass(frozen=True)
class ExternalModel:
    names: tuple[str, ...]  # the best first, for when another model has it already
    files: tuple[Path, ...]  # its shards
    quant: str
    keeper: str
    repo: str = ""  # on Hugging Face


def stored_elsewhere(folders: Iterable[Path]) -> Iterator[ExternalModel]:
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
        with contextlib.suppress(*_ODD_JSON):
            folders.insert(0, Path(_json(home / "settings.json")["downloadsFolder"]).expanduser())
    for folder in dict.fromkeys(folders):
        for repo in _glob(folder, "*/*"):
            yield from _in_repo(repo, f"{repo.parent.name}/{repo.name}", "LM Studio")


def _in_hub_cache() -> Iterator[ExternalModel]:
    """By huggingface_hub's rules, since importing it takes too long."""
    env = os.environ
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or Path(home) / "hub"
    for repo in _glob(Path(os.path.expanduser(cache)), "models--*--*"):  # noqa: PTH111
        snapshots = _glob(repo, "snapshots/*")
        with contextlib.suppress(OSError, ValueError):
            main = (repo / "refs/main").read_text().strip()
            snapshots.sort(key=lambda each: each.name != main)
        for snapshot in snapshots:
            yield from _in_repo(snapshot, "/".join(repo.name.split("--", 2)[1:]), "Hugging Face cache")


def _in_ollama() -> Iterator[ExternalModel]:
    folders = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]  # the second is its service's
    for folder in [Path(given)] if (given := os.environ.get("OLLAMA_MODELS")) else folders:
        for manifest in _glob(folder, "manifests/*/*/*/*"):
            with contextlib.suppress(*_ODD_JSON):
                yield from _in_manifest(folder, manifest)


def _in_manifest(folder: Path, path: Path) -> Iterator[ExternalModel]:
    def blob(layer: dict[str, str]) -> Path:
        if not re.fullmatch(r"sha256:\w+", layer["digest"]):
            raise ValueError
        return folder / "blobs" / layer["digest"].replace(":", "-")

    manifest, quant = _json(path), ""
    files = [blob(each) for each in manifest["layers"] if each["mediaType"] == "application/vnd.ollama.image.model"]
    with contextlib.suppress(*_ODD_JSON):
        quant = str(_json(blob(manifest["config"]))["file_type"])
    name = "/".join(path.parts[-4:-1]).removeprefix("registry.ollama.ai/").removeprefix("library/") + f":{path.name}"
    if len(files) == 1 and files[0].is_file():
        yield ExternalModel((name, f"ollama/{name}"), tuple(files), quant, OLLAMA)


def _in_repo(folder: Path, repo: str, keeper: str) -> Iterator[ExternalModel]:
    for quant, shards in gguf_models(_ggufs(folder)).items():
        yield ExternalModel((f"{repo}:{quant}",), tuple(folder / each for each in shards), quant, keeper, repo)


def _in_folder(folder: Path) -> Iterator[ExternalModel]:
    models: dict[str, list[str]] = {}
    for name in _ggufs(folder):
        models.setdefault(stem_of(name), []).append(name)
    for stem, files in models.items():
        for shards in gguf_models(files).values():
            names = (stem.rpartition("/")[2], f"{folder.name}/{stem}", str(folder / shards[0]))
            yield ExternalModel(names, tuple(folder / each for each in shards), named_quant(shards[0]), "--models-dir")


def _ggufs(folder: Path) -> list[str]:
    """Relative paths, through links too."""
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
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
