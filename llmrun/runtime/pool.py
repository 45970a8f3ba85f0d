"""Defines `Pool`, which offers several models by name and loads each on demand."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self, Unpack

from llmrun.config import checks
from llmrun.config.counterparts import check_keywords
from llmrun.config.load_options import NO_DRAFT_MODEL, OPTION_NAMES, load_options
from llmrun.config.model_params import ModelParams
from llmrun.config.sampling_params import checked_defaults
from llmrun.errors import ArgumentError, Error, KilledError, UnknownModelError, did_you_mean
from llmrun.rpc.probe import probe
from llmrun.runtime.info import Info, info_of
from llmrun.runtime.keywords import LoadKeywords, SamplingDefaults
from llmrun.runtime.lifecycle.state import Phase
from llmrun.runtime.model import Model
from llmrun.runtime.model_spec import FileStamps, changed_file, model_spec_of, stamp_of
from llmrun.runtime.offers import Offers
from llmrun.runtime.pool_models import PoolModels
from llmrun.runtime.status import unloaded_status
from llmrun.store.fetch import is_on_disk
from llmrun.store.library import Library, PathName
from llmrun.store.presets import Preset

_UNHEALTHY = (Phase.STOPPED, Phase.RECOVERING, Phase.WAITING)
_SETTLE_S = 0.1  # for an editor to finish. It may empty the file first, and an empty file is a valid one.

_log = logging.getLogger("llmrun")


class Pool:
    """Several models, each loaded by its first request. They stay side by side while they fit.

    With no models, it offers all that `llmrun ls` shows. The options are `load`'s, and `sampling` has default settings.
    Both hold for each model. The file of presets is read again whenever it has changed.
    """

    def __init__(
        self,
        models: PathName | Iterable[PathName | Preset] = (),
        *,
        params: ModelParams | None = None,
        presets: PathName | None = None,
        models_dir: PathName | Iterable[PathName] | None = None,
        sampling: SamplingDefaults | None = None,
        **options: Unpack[LoadKeywords],
    ) -> None:
        check_keywords("load option", options, OPTION_NAMES)
        library = Library(presets, models_dir)
        self._presets_stamp = stamp_of(library.presets_path)
        self._presets_error: str | None = None  # why the file's present content is not in use
        self._presets_lock = threading.Lock()
        self._first_server_settings = library.server_settings
        self._models = PoolModels(library, params, options, checked_defaults(sampling or {}))
        self._infos: dict[str, tuple[Info, FileStamps]] = {}  # of models that were never asked for

        plain_workers = load_options(params, options).params.rpc
        given = [models] if isinstance(models, str | os.PathLike) else checks.items("models", models)
        named = [each if isinstance(each, Preset) else library.resolve(each) for each in given]
        self._offers = Offers(library, named, has_own_file=bool(presets))
        self._check_options(self._offers)
        probe(plain_workers)  # a load probes too, but a download would come first
        for preset in self._offers.preloaded:
            self._models.get(preset, library, may_fetch=True)
        self._has_preloaded = False

    @property
    def ready(self) -> bool:
        """Whether the named and the pinned models have each been loaded, and none is failing or recovering."""
        statuses = [model.status() for model in self._preloaded()]
        return all(status["plan"] and status["state"] not in _UNHEALTHY for status in statuses)

    def preload(self) -> None:
        """Loads the pinned models, then the named ones. One that doesn't fit beside the earlier ones replaces them."""
        self._has_preloaded = True
        for model in self._preloaded():
            with contextlib.suppress(KilledError):  # from outside, so its next request may well succeed
                model.load()

    def names(self) -> list[str]:
        """Returns the names on offer, aliases included."""
        return list(self._rescan())

    def get(self, name: str | None = None) -> Model:
        """Returns a model, and loads and downloads nothing.

        Names match as in Ollama. With no name, it is the default, or else the only model that is loaded.
        """
        offers = self._current_offers()
        if name is None:
            return self.get(offers.default or self._only_name())
        name = checks.text("The model's name", name)
        preset = offers.find(name, self._models.by_name())
        if not preset and offers.default:
            preset = offers.by_name.get(offers.default)
        if not preset:
            raise self._unknown(name)
        return self._models.get(preset, offers.library, may_fetch=False) or self.get(name)

    def status(self) -> list[dict[str, Any]]:
        """Returns the entries of the server's /status."""
        presets = {preset.name: preset for preset in self._rescan().values()}
        for preset in presets.values():
            if self._models.has_twin_of(preset):  # which may have loaded its model already
                with contextlib.suppress(Error):
                    self._models.get(preset, self._offers.library, may_fetch=False)
        models = self._models.by_name()
        entries = []
        for name, preset in presets.items():
            status = models[name].status() if name in models else unloaded_status(name)
            is_pinned = preset.pinned or self._models.is_pinned(name)
            entries.append(status | {"aliases": list(preset.aliases), "pinned": is_pinned})
        return entries

    def infos(self) -> dict[str, Info | None]:
        """Describes the models by name and alias, without loading. None is one that is not on disk or can't be read."""
        return {name: self._info_of(preset) for name, preset in self._rescan().items()}

    def close(self) -> None:
        """Closes all its models."""
        self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _preloaded(self) -> list[Model]:
        models = self._models.by_name()
        return [models[preset.name] for preset in self._offers.preloaded if preset.name in models]

    def _check_options(self, offers: Offers) -> None:
        """Refuses a bad option now, and not at its model's first request."""
        for preset in offers.by_name.values():
            self._models.options_of(preset)

    def _only_name(self) -> str:
        statuses = [model.status() for model in self._models.by_name().values()]
        loaded = [each for each in statuses if each["state"] == Phase.READY or Phase(each["state"]).is_starting]
        names = list({each["loaded_as"] for each in loaded}) or list(
            {preset.name for preset in self._rescan().values()}
        )
        if len(names) != 1:
            raise ArgumentError(f"Say which model is meant. {self._choices()}")
        return str(names[0])

    def _unknown(self, name: str) -> UnknownModelError:
        near = did_you_mean(name, self._offers.by_name)
        return UnknownModelError(f"There is no model {checks.brief(name)} here.{near} {self._choices()}")

    def _choices(self) -> str:
        names = self._offers.by_name
        return f"There are: {', '.join(names)}." if names else "There is none yet; `llmrun pull` one."

    def _rescan(self) -> dict[str, Preset]:
        return self._current_offers().rescan(self._models.by_name())

    def _current_offers(self) -> Offers:
        """Returns the offers, once the file of presets has been read again if it has changed."""
        path = self._offers.library.presets_path
        if stamp_of(path) != self._presets_stamp and not self._models.is_closed:
            with self._presets_lock:
                stamp = stamp_of(path)
                if stamp != self._presets_stamp:
                    time.sleep(_SETTLE_S)
                    if stamp == stamp_of(path):
                        self._read_presets_again()
                        self._presets_stamp = stamp
        return self._offers

    def _read_presets_again(self) -> None:
        """Takes all of an edit, or else none of it."""
        try:
            offers = self._offers.read_again()
            self._check_options(offers)
            used = filter(None, map(offers.by_name.get, self._models.by_name()))
            self._models.replace_all({each.name: each for each in (*offers.preloaded, *used)}, offers.library)
        except Error as error:
            self._presets_error = str(error)
            _log.warning("The presets stay as they were, until the file is saved again. %s", error)
            return
        self._offers = offers
        self._infos = {}
        self._presets_error = None
        _log.info("The presets were read again from %s.", offers.library.presets_path)
        if offers.library.server_settings != self._first_server_settings:
            _log.warning("The changes under [server] hold only once the server is started again.")
        if self._has_preloaded:
            for preset in offers.preloaded:
                self._models.start_first_load(preset.name)

    def _info_of(self, preset: Preset) -> Info | None:
        if model := self._models.by_name().get(preset.name):
            return model.info()
        if preset.name in self._infos:
            info, stamps = self._infos[preset.name]
            if not changed_file(stamps):
                return info
        with contextlib.suppress(Error, OSError):
            reference = self._offers.library.prefer_external(preset.model)
            if is_on_disk(reference):
                options = self._models.options_of(preset)
                options = replace(options, draft_model=NO_DRAFT_MODEL, params=options.params.with_gpu_layers(None))
                spec = model_spec_of(reference, options, self._models.settings_of(preset))
                info = info_of(spec, None)
                self._infos[preset.name] = (info, spec.stamps)
                return info
        return None
