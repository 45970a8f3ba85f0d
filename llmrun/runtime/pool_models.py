"""Makes a pool's Models, so that presets which differ only in the defaults of their requests share one engine."""

import contextlib
import math
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from llmrun.config.load_options import CHAT_DEFAULT_NAMES, LoadOptions
from llmrun.config.model_params import ModelParams
from llmrun.errors import EngineError, ModelError
from llmrun.runtime.lifecycle.messages import LoadModel, SetIdleUnload, UnloadWhenIdle
from llmrun.runtime.loading.pool_admission import PoolAdmission
from llmrun.runtime.local_model import LocalModel, SharedSupervisor
from llmrun.runtime.model_spec import ModelSpec, RequestDefaults, model_spec_of
from llmrun.runtime.supervisor import Supervisor
from llmrun.store.fetch import fetch_model, is_on_disk
from llmrun.store.library import Library
from llmrun.store.presets import Preset

_RETIRED_IDLE_S = 5  # a caller may load it again through its old Model, and no status would show that


class _LoadKey(NamedTuple):
    """Is equal for two presets that can share an engine."""

    file: str
    options: LoadOptions  # without the defaults for chats


@dataclass(frozen=True)
class Prepared:
    """Holds what was read for a preset's Model. Making it changes nothing in the pool."""

    preset: Preset
    key: _LoadKey
    spec: ModelSpec
    defaults: RequestDefaults


class _Entry(NamedTuple):
    model: LocalModel
    preset: Preset
    shared: SharedSupervisor


class PoolModels:
    """Owns the Models that have been asked for, by their presets' names, and their supervisors. Any thread may call it.

    `params`, `keywords` and `sampling` are the pool's own, and win over each preset's.
    """

    def __init__(
        self, library: Library, params: ModelParams | None, keywords: Mapping[str, Any], sampling: Mapping[str, Any]
    ) -> None:
        self._params = params
        self._keywords = keywords
        self._sampling = sampling
        self._admission = PoolAdmission()
        self._lock = threading.Lock()  # guards changes of the fields below
        self._library = library  # whose presets are the present ones
        self._entries: dict[str, _Entry] = {}
        self._shared: dict[_LoadKey, SharedSupervisor] = {}
        self._retired: list[SharedSupervisor] = []  # that no preset uses any more, but a caller may still hold
        self.is_closed = False

    def by_name(self) -> dict[str, LocalModel]:
        return {name: entry.model for name, entry in list(self._entries.items())}

    def is_pinned(self, name: str) -> bool:
        """Says whether a Model's engine is pinned, by its own preset or by another that shares it."""
        entry = self._entries.get(name)
        return entry is not None and entry.shared.supervisor.is_pinned

    def options_of(self, preset: Preset) -> LoadOptions:
        return preset.options(self._params, self._keywords)

    def settings_of(self, preset: Preset) -> dict[str, Any]:
        return {**preset.settings, **self._sampling}

    def has_twin_of(self, preset: Preset) -> bool:
        """Says whether a preset is written like one that has a Model, but for its defaults. It reads no model."""
        return any(_as_written(entry.preset) == _as_written(preset) for entry in list(self._entries.values()))

    def get(self, preset: Preset, library: Library, may_fetch: bool) -> LocalModel | None:
        """Returns the preset's Model, and makes it at first use. It is None if the presets have changed meanwhile."""
        if entry := self._entries.get(preset.name):
            return entry.model
        prepared = self.prepare(preset, library, may_fetch)
        with self._lock:
            if library is not self._library:
                return None
            if preset.name not in self._entries:  # another thread may have been quicker
                self._add(prepared)
                self._update_supervisors()
            return self._entries[preset.name].model

    def prepare(self, preset: Preset, library: Library, may_fetch: bool) -> Prepared:
        """Reads the preset's files. Raises an Error if they are missing, or don't suit its options."""
        reference = library.prefer_external(preset.model)
        options = library.with_draft_resolved(self.options_of(preset))
        for needed in (reference, options.named_draft):
            if needed and not (may_fetch or is_on_disk(needed)):
                raise ModelError(f"{preset.name} is not on this machine yet. Fetch it with `llmrun pull {needed}`.")
        no_defaults: dict[str, Any] = dict.fromkeys(CHAT_DEFAULT_NAMES)
        file = fetch_model(reference, with_projector=options.mmproj is None)
        key = _LoadKey(os.path.realpath(file), replace(options, **no_defaults))
        shared = self._shared.get(key)
        spec = shared.supervisor.state.spec if shared else model_spec_of(reference, key.options, {})
        return Prepared(preset, key, spec, RequestDefaults.of(options, self.settings_of(preset)))

    def replace_all(self, presets: Mapping[str, Preset], library: Library) -> None:
        """Has these presets take the place of all. An engine that none of them uses unloads once it is idle.

        If the model of an edited preset can't be read, it raises and changes nothing.
        """
        kept = {name for name, entry in list(self._entries.items()) if entry.preset == presets.get(name)}
        prepared = []
        for preset in presets.values():
            # A model that the file doesn't name may have been deleted, which is no fault of the edit's.
            with contextlib.nullcontext() if preset.where else contextlib.suppress(ModelError):
                if preset.name not in kept:
                    prepared.append(self.prepare(preset, library, may_fetch=False))
        with self._lock:
            gone = self._entries.keys() - kept - {each.preset.name for each in prepared}
            for name in gone:
                del self._entries[name]
            self._library = library
            for entry in self._entries.values():
                entry.model.library = library
            for each in prepared:
                self._add(each)
            self._update_supervisors()

    def start_first_load(self, name: str) -> None:
        """Has a Model load unless it has before, and doesn't wait for that. Its status tells of a failure."""
        entry = self._entries.get(name)
        if entry and not entry.shared.supervisor.state.ready:
            entry.shared.supervisor.start(LoadModel(), lambda _: None)

    def readers_of(self, path: Path) -> list[LocalModel]:
        """Returns the Models whose weights, drafter or adapters are in that file."""
        real_path = path.resolve()
        entries = list(self._entries.values())
        return [
            each.model for each in entries if real_path in map(Path.resolve, each.shared.supervisor.state.spec.stamps)
        ]

    def forget(self, models: list[LocalModel]) -> None:
        """Closes these Models, so that the next use of their names makes new ones."""
        with self._lock:
            for model in models:
                self._entries.pop(model.name, None)
            self._update_supervisors()
        for model in models:
            model.close()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        for shared in (*self._shared.values(), *self._retired):
            shared.close()

    def _add(self, prepared: Prepared) -> None:
        if self.is_closed:
            raise EngineError("This pool has been closed. Make another.")
        preset = prepared.preset
        shared = self._shared.get(prepared.key)
        if not (shared and shared.close.alive):
            shared = SharedSupervisor(Supervisor(preset.name, prepared.spec, self._admission))
            self._shared[prepared.key] = shared
        model = LocalModel(shared, self._library, preset.name, preset.aliases, prepared.defaults)
        self._entries[preset.name] = _Entry(model, preset, shared)

    def _update_supervisors(self) -> None:
        """Pins the supervisors that a pinned preset uses, and retires those that no preset uses."""
        for key, shared in list(self._shared.items()):
            supervisor = shared.supervisor
            presets = [entry.preset for entry in self._entries.values() if entry.shared is shared]
            is_pinned = any(preset.pinned for preset in presets)
            if is_pinned != supervisor.is_pinned:
                supervisor.is_pinned = is_pinned
                idle_s = None if is_pinned else key.options.idle_unload
                supervisor.post(SetIdleUnload(math.inf if idle_s is None else idle_s))
            if presets:
                shared.name = presets[0].name
            else:
                supervisor.post(UnloadWhenIdle())
                supervisor.post(SetIdleUnload(_RETIRED_IDLE_S))
                self._retired.append(self._shared.pop(key))


def _as_written(preset: Preset) -> tuple[str, dict[str, Any]]:
    keywords = {name: value for name, value in preset.load_keywords.items() if name not in CHAT_DEFAULT_NAMES}
    return os.fspath(preset.model), keywords
