"""Every name that this machine knows a model by: presets, llmrun's own models, and other programs'."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from llmrun.config import checks
from llmrun.config.load_options import LoadOptions
from llmrun.errors import ArgumentError, ModelError
from llmrun.store.catalogue import catalogue
from llmrun.store.external_stores import ExternalModel, stored_elsewhere
from llmrun.store.fetch import on_disk
from llmrun.store.presets import Preset, index_by_name, read_presets
from llmrun.store.quants import best_quant
from llmrun.store.records import records
from llmrun.store.references import Source, name_of, parse, short_name
from llmrun.system.paths import config_folder

PathName = str | os.PathLike[str]

_log = logging.getLogger("llmrun.progress")


@dataclass(frozen=True)
class Listed:
    name: str
    path: Path
    quant: str
    size_bytes: int
    keeper: str
    repo: str = ""


class Library:
    def __init__(
        self, presets: PathName | None = None, models_dir: PathName | Iterable[PathName] | None = None
    ) -> None:
        given = [models_dir] if isinstance(models_dir, str | os.PathLike) else models_dir or ()
        self._folders = [_path("models_dir", each) for each in checks.items("models_dir", given)]
        for folder in self._folders:
            if not os.path.isdir(folder):  # noqa: PTH112 (Path's own raises for a long name)
                raise ArgumentError(f"models_dir must be a folder, and there is none at {folder}.")
        self._given = None if presets is None else read_presets(_path("presets", presets))

    @property
    def presets(self) -> dict[str, Preset]:
        return self._file[0]

    @property
    def default(self) -> str | None:
        """The preset that answers unknown names."""
        return self._file[1]

    def on_disk(self) -> list[Listed]:
        """llmrun's own, then those of other programs."""
        own = [record for record in records() if record.is_whole]
        listed = [
            _listed(ExternalModel((name_of(each),), tuple(map(Path, each.files)), each.quant, "llmrun")) for each in own
        ]
        found = sorted(filter(None, listed), key=lambda each: each.name)
        taken = {*catalogue().entries, *(each.name for each in found), *(record.reference for record in own)}
        own_files = {os.path.realpath(record.files[0]) for record in own}
        for stored in stored_elsewhere(self._folders):
            name = next((each for each in stored.names if each not in taken), None)
            if name and os.path.realpath(stored.files[0]) not in own_files and (entry := _listed(stored)):
                taken.add(name)
                found.append(replace(entry, name=name))
        return found

    def resolve(self, reference: PathName | None) -> Preset:
        """What is on disk at that path wins over a preset, and a preset over any other name."""
        reference = catalogue().default if reference is None else reference
        if not _is_name(reference):
            name = short_name(reference)
            return Preset(name, reference if isinstance(reference, str) else Path(reference))
        assert isinstance(reference, str)
        if preset := index_by_name(self.presets.values()).get(reference):
            return replace(preset, model=self.in_place(preset.model))
        model = self.in_place(reference)
        return Preset(reference if isinstance(model, Path) else short_name(reference), model)

    def with_draft_resolved(self, options: LoadOptions) -> LoadOptions:
        if not options.draft_model:
            return options
        model = self.resolve(options.draft_model).model
        return replace(options, draft_model=str(source if isinstance(source := parse(model), Path) else model))

    def in_place(self, reference: str | Path) -> str | Path:
        """The file, if another program has the model and llmrun hasn't."""
        if not (found := self.elsewhere(reference)):
            return reference
        if found.name != reference:
            _log.info("Using %s (%s).", found.name, found.keeper)
        return found.path

    def elsewhere(self, reference: str | Path) -> Listed | None:
        if not (isinstance(reference, str) and _is_name(reference)):
            return None
        source = None
        with contextlib.suppress(ModelError):
            source = parse(reference)
        if isinstance(source, Path) or (source and on_disk(source)):
            return None
        others = [each for each in self.on_disk() if each.keeper != "llmrun"]
        by_name = {each.name: each for each in others}
        if found := by_name.get(reference) or by_name.get(f"{reference}:latest"):
            return found
        return _of_repo(source, others) if source else None

    @functools.cached_property
    def _file(self) -> tuple[dict[str, Preset], str | None]:
        path = config_folder() / "presets.toml"
        return self._given or (read_presets(path) if os.path.lexists(path) else ({}, None))


def _of_repo(source: Source, others: list[Listed]) -> Listed | None:
    quants = {each.quant: each for each in others if each.repo.casefold() == source.location.casefold()}
    if source.quant or not quants:
        return quants.get(source.quant or "")
    return quants[best_quant({quant: each.size_bytes for quant, each in quants.items()})]


def _listed(stored: ExternalModel) -> Listed | None:
    try:
        size_bytes = sum(file.stat().st_size for file in stored.files)
    except OSError:  # it has just been deleted
        return None
    return Listed(stored.names[0], stored.files[0], stored.quant, size_bytes, stored.keeper, stored.repo)


def _is_name(reference: object) -> bool:
    return isinstance(reference, str) and not os.path.isfile(os.path.expanduser(reference.replace("\0", "")))  # noqa: PTH111, PTH113


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentError(f"{name} must be a path, not {checks.brief(value)}.")
    return Path(os.path.expanduser(checks.c_text(name, os.fspath(value)))).absolute()  # noqa: PTH111
