"""This module resolves every name that this machine knows a model by: presets, llmrun's own, and other programs'."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmrun.config import checks
from llmrun.config.load_options import LoadOptions
from llmrun.config.server_settings import ServerSettings
from llmrun.errors import ArgumentError, ModelError
from llmrun.store.catalogue import catalogue
from llmrun.store.external_stores import OLLAMA, external_models
from llmrun.store.fetch import on_disk
from llmrun.store.gguf_kinds import peek_header
from llmrun.store.model_files import matching_tag, model_rank
from llmrun.store.ollama_layouts import OllamaLayout, ollama_layout
from llmrun.store.presets import Preset, PresetsFile, index_by_name, read_presets
from llmrun.store.records import Record, records
from llmrun.store.references import Source, name_of, parse, short_name
from llmrun.system.paths import config_folder

PathName = str | os.PathLike[str]

_OWN_ORIGIN = "llmrun"

_log = logging.getLogger("llmrun.progress")


@dataclass(frozen=True)
class Listed:
    """A model on disk, as `llmrun ls` shows it."""

    name: str
    path: Path
    quant: str
    size_bytes: int
    origin: str  # the program whose folder it is in
    repo: str = ""  # on Hugging Face, if it is known
    aliases: tuple[str, ...] = ()  # other names that a server takes for it

    @property
    def ollama_layout(self) -> OllamaLayout | None:
        """Returns why a blob of Ollama's needs its patches, if it does. This reads the header."""
        return _layout_of(self.path) if self.origin == OLLAMA else None


class Library:
    """Resolves names with one file of presets and some folders of models. It never downloads or writes.

    The presets are read once, and the folders on every call, so a model that arrives later is found. Any thread may
    call it.
    """

    def __init__(
        self, presets: PathName | None = None, models_dir: PathName | Iterable[PathName] | None = None
    ) -> None:
        if isinstance(models_dir, str | os.PathLike):
            models_dir = [models_dir]
        self._folders = [_path("models_dir", each) for each in checks.items("models_dir", models_dir or ())]
        for folder in self._folders:
            if not os.path.isdir(folder):  # noqa: PTH112 (Path's own raises for a long name)
                raise ArgumentError(f"models_dir must be a folder, and there is none at {folder}.")
        self.presets_path = config_folder() / "presets.toml" if presets is None else _path("presets", presets)
        self._given_presets = None if presets is None else read_presets(self.presets_path)

    @property
    def presets(self) -> dict[str, Preset]:
        """Returns the presets by name, from the given file or else from the configuration folder's."""
        return self._presets_file.presets

    @property
    def default(self) -> str | None:
        """Returns the name of the preset that answers unknown names, if there is one."""
        return self._presets_file.default

    @property
    def server_settings(self) -> ServerSettings:
        return self._presets_file.server

    def read_again(self) -> "Library":
        """Returns a library with the presets that the file has now. Raises ArgumentError if it is missing or wrong."""
        return Library(self.presets_path, self._folders)

    def plain_preset(self, name: str, model: str | Path, aliases: tuple[str, ...] = ()) -> Preset:
        """Returns a preset that only names a model, and so has only the options that hold for every model."""
        return Preset(name, model, aliases, defaults=self._presets_file.defaults)

    def on_disk(self) -> list[Listed]:
        """Returns llmrun's own models, and then other programs', each under a name that nothing before it has."""
        own = [record for record in records() if record.is_whole]
        found = sorted(filter(None, map(_own_listed, own)), key=lambda each: each.name)
        taken = {*(each.name for each in found), *(record.reference for record in own)}
        own_files = {os.path.realpath(record.files[0]) for record in own}
        for model in external_models(self._folders):
            name = next((each for each in model.names if each not in taken and _may_have(each, model.files[0])), None)
            is_own = os.path.realpath(model.files[0]) in own_files  # llmrun downloads into the hub's cache too.
            if not name or is_own:
                continue
            if entry := _listed(name, model.files, model.quant, model.origin, model.repo):
                taken.add(name)
                found.append(entry)
        return found

    def resolve(self, reference: PathName | None) -> Preset:
        """Returns the preset that a reference means, or one that only names the model. None is the default model.

        A file at that path wins over a preset, and a preset over any other name.
        """
        if reference is None:
            reference = catalogue().default
        if not _is_name(reference):
            name = short_name(reference)
            return self.plain_preset(name, reference if isinstance(reference, str) else Path(reference))
        assert isinstance(reference, str)
        if preset := self.preset_named(reference):
            return replace(preset, model=self.prefer_external(preset.model))
        model = self.prefer_external(reference)
        is_external = isinstance(model, Path)
        return self.plain_preset(reference if is_external else short_name(reference), model)

    def preset_named(self, reference: PathName | None) -> Preset | None:
        """Returns the preset that `resolve` would take, as it is written, or None. It looks for no model."""
        if reference is None:
            reference = catalogue().default
        return index_by_name(self.presets.values()).get(str(reference)) if _is_name(reference) else None

    def with_draft_resolved(self, options: LoadOptions) -> LoadOptions:
        """Returns the options with their draft model as an absolute path, or as a reference to fetch.

        If they name none, they get the folders in which to look for one.
        """
        if not options.named_draft:
            return replace(options, model_folders=tuple(self._folders))
        model = self.resolve(options.named_draft).model
        source = parse(model)
        return replace(options, draft_model=str(source if isinstance(source, Path) else model))

    def prefer_external(self, reference: str | Path) -> str | Path:
        """Returns another program's file of the model, if `elsewhere` finds one, or else the reference itself."""
        found = self.external_copy(reference)
        if not found:
            return reference
        if found.name != reference:
            _log.info("Using %s (%s).", found.name, found.origin)
        return found.path

    def external_copy(self, reference: str | Path) -> Listed | None:
        """Returns another program's copy of the model, unless llmrun has its own or the reference is a file."""
        if not (isinstance(reference, str) and _is_name(reference)):
            return None
        source = None
        with contextlib.suppress(ModelError):  # Only another program may know the name.
            source = parse(reference)
        if isinstance(source, Path) or (source and on_disk(source)):
            return None
        others = [each for each in self.on_disk() if each.origin != _OWN_ORIGIN]
        by_name = {each.name: each for each in others}
        found = by_name.get(reference) or by_name.get(f"{reference}:latest")  # That is Ollama's default tag.
        if found:
            return found
        if (blob := by_name.get(f"ollama/{reference}")) and (layout := blob.ollama_layout):
            _log.info("%s %s", blob.name, layout)
        return _best_in_repo(source, others) if source else None

    @functools.cached_property
    def _presets_file(self) -> PresetsFile:
        if self._given_presets:
            return self._given_presets
        path = self.presets_path
        return read_presets(path) if os.path.lexists(path) else PresetsFile(presets={}, default=None)


def _may_have(name: str, path: Path) -> bool:
    """True if another program's file may go by that name, which the catalogue may have too.

    People run Ollama's models by their names, so an entry that is not reserved gives way to one that llmrun can run.
    """
    entry = catalogue().entries.get(name)
    if not entry:
        return True
    if entry.reserved:
        return False
    layout = _layout_of(path)
    return not layout or layout.loads


def _layout_of(path: Path) -> OllamaLayout | None:
    header = peek_header(path)
    return ollama_layout(header) if header else None


def _best_in_repo(source: Source, others: list[Listed]) -> Listed | None:
    """Returns the listed model of that repository and quant. With no quant, it is the best that is there."""
    copies = [each for each in others if each.repo.casefold() == source.location.casefold()]
    copies.sort(key=lambda each: model_rank(f"{each.quant}/{each.path.name}", each.size_bytes))
    if not source.quant:
        return next(iter(copies), None)
    by_tag = {each.name.rpartition(":")[2]: each for each in copies}
    tag = matching_tag(source.quant, {tag: each.path.name for tag, each in by_tag.items()})
    return by_tag[tag] if tag else None


def _own_listed(record: Record) -> Listed | None:
    """Clients may know the model by its repository, from before the catalogue named it, so that name stays an alias."""
    name = name_of(record)
    listed = _listed(name, [*map(Path, record.files)], record.quant, _OWN_ORIGIN)
    entry = catalogue().entries.get(name)
    return replace(listed, aliases=(record.reference,)) if listed and entry and not entry.reserved else listed


def _listed(name: str, files: Sequence[Path], quant: str, origin: str, repo: str = "") -> Listed | None:
    try:
        size_bytes = sum(file.stat().st_size for file in files)
    except OSError:  # It has just been deleted.
        return None
    return Listed(name, files[0], quant, size_bytes, origin, repo)


def _is_name(reference: object) -> bool:
    """True for a string that is not the path of a file."""
    if not isinstance(reference, str):
        return False
    path = os.path.expanduser(reference.replace("\0", ""))  # noqa: PTH111 (Path's own raises for an unknown ~user)
    return not os.path.isfile(path)  # noqa: PTH113 (Path's own raises for a long name)


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentError(f"{name} must be a path, not {checks.brief(value)}.")
    return Path(os.path.expanduser(checks.c_text(name, os.fspath(value)))).absolute()  # noqa: PTH111
