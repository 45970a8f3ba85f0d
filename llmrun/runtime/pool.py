"""Defines `Pool`, which offers several models by name and loads each on demand."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from llmrun.config import checks
from llmrun.config.load_options import NO_DRAFT_MODEL, LoadOptions, load_options
from llmrun.config.model_params import ModelParams
from llmrun.errors import ArgumentError, EngineError, Error, KilledError, ModelError, UnknownModelError, did_you_mean
from llmrun.rpc.probe import probe
from llmrun.runtime.info import Info, info_of, spec_of
from llmrun.runtime.lifecycle.state import Phase
from llmrun.runtime.loading.pool_admission import PoolAdmission
from llmrun.runtime.model import Model
from llmrun.runtime.model_spec import FileStamps, ModelSpec, changed_file, model_spec_of
from llmrun.runtime.status import unloaded_status
from llmrun.runtime.supervisor import Supervisor
from llmrun.store.client_names import matching_name, source_of
from llmrun.store.fetch import fetch_source, is_on_disk
from llmrun.store.library import Library, PathName
from llmrun.store.presets import Preset, index_by_name

_UNHEALTHY = (Phase.STOPPED, Phase.RECOVERING, Phase.WAITING)


class Pool:
    """Several models, each loaded by its first request. They stay side by side while they fit.

    With no models, it offers all that `llmrun ls` shows. The options are `load`'s, and hold for each model.
    """

    def __init__(
        self,
        models: PathName | Iterable[PathName | Preset] = (),
        *,
        params: ModelParams | None = None,
        presets: PathName | None = None,
        models_dir: PathName | Iterable[PathName] | None = None,
        **options: Any,
    ) -> None:
        self._library = Library(presets, models_dir)
        self._params = params
        self._keywords = options
        self._admission = PoolAdmission()
        self._lock = threading.Lock()  # guards changes of the three fields below
        self._is_closed = False
        self._models: dict[str, Model] = {}  # those that have been asked for
        self._offers: dict[str, Preset] = {}  # by name and alias
        self._infos: dict[str, tuple[Info, FileStamps]] = {}  # of models that were never asked for

        plain_workers = load_options(params, options).params.rpc
        given = [models] if isinstance(models, str | os.PathLike) else checks.items("models", models)
        named = [each if isinstance(each, Preset) else self._library.resolve(each) for each in given]
        self._offers_all = not named
        offers_presets = bool(presets) or self._offers_all
        self._offers = self._first_offers(named, offers_presets)
        for preset in self._offers.values():
            self._options_of(preset)  # so that a bad option is refused now, and not at its model's first request
        self._default = self._default_name(named, offers_presets)
        probe(plain_workers)  # a load probes too, but a download would come first
        pinned = [preset for preset in self._offers.values() if preset.pinned]
        self._preloaded = list(dict.fromkeys(self._model_of(preset, may_fetch=True) for preset in (*pinned, *named)))

    @property
    def ready(self) -> bool:
        """Whether the named and the pinned models have each been loaded, and none is failing or recovering."""
        statuses = [model.status() for model in self._preloaded]
        return all(status["plan"] and status["state"] not in _UNHEALTHY for status in statuses)

    def preload(self) -> None:
        """Loads the pinned models, then the named ones. One that doesn't fit beside the earlier ones replaces them."""
        for model in self._preloaded:
            with contextlib.suppress(KilledError):  # from outside, so its next request may well succeed
                model.load()

    def names(self) -> list[str]:
        """Returns the names on offer, aliases included."""
        return list(self._rescan())

    def get(self, name: str | None = None) -> Model:
        """Returns a model, and loads and downloads nothing.

        Names match as in Ollama. With no name, it is the default, or else the only model that is loaded.
        """
        if name is None:
            return self._unnamed()
        name = checks.text("The model's name", name)
        preset = self._offer_named(name)
        if not preset and self._default:
            preset = self._offers.get(self._default)
        if not preset:
            raise UnknownModelError(
                f"There is no model {checks.brief(name)} here.{did_you_mean(name, self._offers)} {self._choices()}"
            )
        return self._model_of(preset, may_fetch=False)

    def status(self) -> list[dict[str, Any]]:
        """Returns the entries of the server's /status."""
        presets = {preset.name: preset for preset in self._rescan().values()}
        entries = []
        for name, preset in presets.items():
            model = self._models.get(name)
            status = model.status() if model else unloaded_status(name)
            entries.append(status | {"aliases": list(preset.aliases), "pinned": preset.pinned})
        return entries

    def infos(self) -> dict[str, Info | None]:
        """Describes the models by name and alias, without loading. None is one that is not on disk or can't be read."""
        return {name: self._info_of(preset) for name, preset in self._rescan().items()}

    def close(self) -> None:
        """Closes all its models."""
        with self._lock:
            self._is_closed = True
        for model in list(self._models.values()):
            model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _first_offers(self, named: list[Preset], offers_presets: bool) -> dict[str, Preset]:
        taken = {preset.name for preset in named}
        presets = self._library.presets.values() if offers_presets else ()
        return index_by_name([*named, *(preset for preset in presets if preset.name not in taken)])

    def _default_name(self, named: list[Preset], offers_presets: bool) -> str | None:
        """Returns the model that answers to unknown names: the presets' default, or the only one that was named."""
        if (offers_presets or len(named) > 1) and self._library.default in self._offers:
            return self._library.default
        is_lone = len({preset.name for preset in self._offers.values()}) == 1
        return named[0].name if named and is_lone else None

    def _unnamed(self) -> Model:
        if self._default:
            return self.get(self._default)
        phases = {name: Phase(model.status()["state"]) for name, model in list(self._models.items())}
        loaded = [name for name, phase in phases.items() if phase is Phase.READY or phase.is_starting]
        names = loaded or list({preset.name for preset in self._rescan().values()})
        if len(names) != 1:
            raise ArgumentError(f"Say which model is meant. {self._choices()}")
        return self.get(names[0])

    def _choices(self) -> str:
        return f"There are: {', '.join(self._offers)}." if self._offers else "There is none yet; `llmrun pull` one."

    def _offer_named(self, name: str) -> Preset | None:
        offers = self._offers if name in self._offers else self._rescan()
        return _preset_named(name, offers)

    def _on_disk(self) -> dict[str, Preset]:
        """Returns the models that `llmrun ls` shows, by name and alias."""
        on_disk = [Preset(each.name, each.path, each.aliases) for each in self._library.on_disk()]
        return {alias: each for each in on_disk for alias in each.aliases} | {each.name: each for each in on_disk}

    def _rescan(self) -> dict[str, Preset]:
        """Returns the offers, as models come and go on disk. A preset stays, and so does a model that has been used."""
        if self._offers_all:
            listed = self._on_disk()
            kept = {*self._models, *self._library.presets}
            with self._lock:
                staying = {name: preset for name, preset in self._offers.items() if preset.name in kept}
                self._offers = staying | {name: preset for name, preset in listed.items() if name not in staying}
        return self._offers

    def _options_of(self, preset: Preset) -> LoadOptions:
        options = preset.options(self._params, self._keywords)
        return replace(options, idle_unload=None) if preset.pinned else options

    def _info_of(self, preset: Preset) -> Info | None:
        if model := self._models.get(preset.name):
            return model.info()
        if preset.name in self._infos:
            info, stamps = self._infos[preset.name]
            if not changed_file(stamps):
                return info
        with contextlib.suppress(Error, OSError):
            reference = self._library.prefer_external(preset.model)
            if is_on_disk(reference):
                options = replace(self._options_of(preset), draft_model=NO_DRAFT_MODEL)
                spec = model_spec_of(reference, options, preset.sampling)
                info = info_of(spec, None)
                self._infos[preset.name] = (info, spec.stamps)
                return info
        return None

    def _model_of(self, preset: Preset, may_fetch: bool) -> Model:
        if model := self._models.get(preset.name):
            return model
        spec = self._spec_of(preset, may_fetch)
        with self._lock:
            if self._is_closed:
                raise EngineError("This pool has been closed. Make another.")
            if preset.name not in self._models:  # another thread may have been quicker
                supervisor = Supervisor(preset.name, spec, self._admission, preset.pinned)
                self._models[preset.name] = Model(supervisor, self._library, preset.aliases)
            return self._models[preset.name]

    def _spec_of(self, preset: Preset, may_fetch: bool) -> ModelSpec:
        reference = self._library.prefer_external(preset.model)
        options = self._library.with_draft_resolved(self._options_of(preset))
        for needed in (reference, options.named_draft):
            if needed and not (may_fetch or is_on_disk(needed)):
                raise ModelError(f"{preset.name} is not on this machine yet. Fetch it with `llmrun pull {needed}`.")
        return model_spec_of(reference, options, preset.sampling)


# The next three functions are for the server, and are not part of the public API.


def is_closed(pool: Pool) -> bool:
    return pool._is_closed


def pull_into(pool: Pool, name: str) -> None:
    """Fetches a model unless it is here, and has the pool offer it. The name is never taken for a path."""
    preset = pool._offer_named(name) or _preset_named(name, pool._on_disk())
    if not preset or (isinstance(preset.model, Path) and not preset.model.exists()):
        path = fetch_source(source_of(name))
        preset = _preset_named(name, pool._on_disk()) or Preset(name, path)
    pool._spec_of(preset, may_fetch=True)  # which fetches what a preset names, and refuses a file that is no model
    with pool._lock:
        pool._offers = index_by_name([preset]) | pool._offers


@contextlib.contextmanager
def withdrawing(pool: Pool, path: Path) -> Iterator[None]:
    """Unloads the models that read a file, for the block to delete it, and then forgets them. A preset stays on offer.

    Raises BusyError if one has a request open, and ArgumentError if the pool's readiness depends on one.
    """
    real_path = path.resolve()
    readers = [
        model for model in list(pool._models.values()) if real_path in map(Path.resolve, spec_of(model.info()).stamps)
    ]
    if needed := next((model for model in readers if model in pool._preloaded), None):
        raise ArgumentError(f"The server was started with {needed.name}. Stop it, and then use `llmrun rm`.")
    for model in readers:
        model.unload()
    yield
    with pool._lock:
        for model in readers:
            pool._models.pop(model.name, None)
        pool._offers = {
            name: preset
            for name, preset in pool._offers.items()
            if preset.model != path or preset.name in pool._library.presets
        }
    for model in readers:
        model.close()


def _preset_named(name: str, presets: dict[str, Preset]) -> Preset | None:
    match = matching_name(name, presets)
    return None if match is None else presets[match]
