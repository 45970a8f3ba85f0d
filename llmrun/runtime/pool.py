"""`llmrun.Pool`."""

import contextlib
import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

from llmrun.config import checks
from llmrun.config.load_options import LoadOptions, load_options
from llmrun.config.model_params import ModelParams
from llmrun.errors import ArgumentError, EngineError, Error, KilledError, ModelError, UnknownModelError, did_you_mean
from llmrun.rpc.probe import probe
from llmrun.runtime.info import Info, info_of
from llmrun.runtime.loading.pool_admission import Room
from llmrun.runtime.model import Model, unloaded_status
from llmrun.runtime.model_spec import model_spec_of
from llmrun.runtime.supervisor import STARTING, Supervisor
from llmrun.store.fetch import is_at_hand
from llmrun.store.library import Library, PathName
from llmrun.store.presets import Preset, index_by_name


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
        self._library, self._params, self._keywords = Library(presets, models_dir), params, options
        self._room, self._lock, self._closed = Room(), threading.Lock(), False
        self._models: dict[str, Model] = {}
        self._infos: dict[str, Info] = {}  # of models that were never asked for
        workers = load_options(params, options).params.rpc
        given = [models] if isinstance(models, str | os.PathLike) else checks.items("models", models)
        named = [each if isinstance(each, Preset) else self._library.resolve(each) for each in given]
        self._offers_all = not named
        others = self._library.presets.values() if presets or self._offers_all else ()
        self._offers = index_by_name([*named, *(each for each in others if each.name not in {n.name for n in named})])
        for preset in self._offers.values():
            self._options_of(preset)
        default = self._library.default if presets or self._offers_all or len(named) > 1 else None
        self._default = default if default in self._offers else named[0].name if self._is_lone(named) else None
        probe(workers)  # a load probes too, but a download would come first
        first = [*(each for each in self._offers.values() if each.pinned), *named]
        self._first = list(dict.fromkeys(self._model_of(preset, may_fetch=True) for preset in first))

    @property
    def ready(self) -> bool:
        """Whether the named and the pinned models have each been loaded, and none is failing or recovering."""
        statuses = map(Model.status, self._first)
        return all(each["plan"] and each["state"] not in ("stopped", "recovering", "waiting") for each in statuses)

    def preload(self) -> None:
        """Loads the pinned models, then the named ones. One that doesn't fit beside the earlier ones replaces them."""
        for model in self._first:
            with contextlib.suppress(KilledError):  # from outside, so its next request may well succeed
                model.load()

    def names(self) -> list[str]:
        """With aliases."""
        return list(self._rescan())

    def get(self, name: str | None = None) -> Model:
        """It loads and downloads nothing. With no name, it is the default, or else the only model that is loaded."""
        if name is None:
            return self._unnamed()
        name = checks.text("The model's name", name)
        preset = self._offers.get(name) or self._rescan().get(name) or self._offers.get(f"{name}:latest")
        if not (preset := preset or self._offers.get(self._default or "")):
            raise UnknownModelError(
                f"There is no model {checks.brief(name)} here.{did_you_mean(name, self._offers)} {self._choices()}"
            )
        return self._model_of(preset, may_fetch=False)

    def status(self) -> list[dict[str, Any]]:
        """The entries of the server's /status."""
        presets = {preset.name: preset for preset in self._rescan().values()}
        return [
            (model.status() if (model := self._models.get(name)) else unloaded_status(name))
            | {"aliases": list(preset.aliases), "pinned": preset.pinned}
            for name, preset in presets.items()
        ]

    def infos(self) -> dict[str, Info | None]:
        """By name and alias, without loading. None for a model that is not on disk or can't be read."""
        return {name: self._info_of(preset) for name, preset in self._rescan().items()}

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for model in self._models.values():
            model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_lone(self, named: list[Preset]) -> bool:
        return bool(named) and len({each.name for each in self._offers.values()}) == 1

    def _unnamed(self) -> Model:
        if self._default:
            return self.get(self._default)
        loaded = [name for name, model in list(self._models.items()) if model.status()["state"] in ("ready", *STARTING)]
        if len(names := loaded or list({each.name for each in self._rescan().values()})) != 1:
            raise ArgumentError(f"Say which model is meant. {self._choices()}")
        return self.get(names[0])

    def _choices(self) -> str:
        return f"There are: {', '.join(self._offers)}." if self._offers else "There is none yet; `llmrun pull` one."

    def _rescan(self) -> dict[str, Preset]:
        """Models come and go on disk. A preset stays on offer, and so does a model that has been used."""
        if self._offers_all:
            listed = {each.name: Preset(each.name, each.path) for each in self._library.on_disk()}
            kept = {*self._models, *self._library.presets}
            with self._lock:
                staying = {name: each for name, each in self._offers.items() if each.name in kept}
                self._offers = staying | {name: each for name, each in listed.items() if name not in staying}
        return self._offers

    def _options_of(self, preset: Preset) -> LoadOptions:
        options = preset.options(self._params, self._keywords)
        return replace(options, idle_unload=None) if preset.pinned else options

    def _info_of(self, preset: Preset) -> Info | None:
        if model := self._models.get(preset.name):
            return model.info()
        with contextlib.suppress(Error, OSError):
            if (info := self._infos.get(preset.name)) and info.path.stat().st_mtime <= info.modified_at:
                return info
            if is_at_hand(reference := self._library.in_place(preset.model)):
                options = replace(self._options_of(preset), draft_model=None)
                self._infos[preset.name] = info_of(model_spec_of(reference, options, {}), None)
                return self._infos[preset.name]
        return None

    def _model_of(self, preset: Preset, may_fetch: bool) -> Model:
        if preset.name not in self._models:
            reference = self._library.in_place(preset.model)
            options = self._library.with_draft_resolved(self._options_of(preset))
            for each in filter(None, (reference, options.draft_model)):
                if not (may_fetch or is_at_hand(each)):
                    raise ModelError(f"{preset.name} is not on this machine yet. Fetch it with `llmrun pull {each}`.")
            model_spec = model_spec_of(reference, options, preset.sampling)
            with self._lock:
                if self._closed:
                    raise EngineError("This pool has been closed. Make another.")
                if preset.name not in self._models:
                    self._room.add(supervisor := Supervisor(preset.name, model_spec, self._room.turn), preset.pinned)
                    self._models[preset.name] = Model(supervisor, self._library, preset.aliases)
        return self._models[preset.name]
