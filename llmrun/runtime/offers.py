"""Knows which models a pool offers, under which names, for one version of the file of presets."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import replace

from llmrun.errors import ArgumentError
from llmrun.store.client_names import matching_name
from llmrun.store.library import Library
from llmrun.store.presets import Preset, index_by_name


class Offers:
    """Holds presets by name and alias. Any thread may call it. An edit of the file makes another, by `read_again`.

    With no `named` models it offers all that are on disk. With none, or with `has_own_file`, it offers the presets.
    """

    def __init__(self, library: Library, named: Sequence[Preset], has_own_file: bool) -> None:
        self.library = library
        self.named = named
        self._has_own_file = has_own_file
        self._lock = threading.Lock()  # guards changes of `by_name`
        offers_presets = has_own_file or not named
        taken = {preset.name for preset in named}
        presets = library.presets.values() if offers_presets else ()
        self.by_name = index_by_name([*named, *(preset for preset in presets if preset.name not in taken)])
        self.default = self._default_name(offers_presets)

    @property
    def preloaded(self) -> list[Preset]:
        """Returns the pinned presets, and then the named ones."""
        pinned = [preset for preset in self.by_name.values() if preset.pinned]
        return list({preset.name: preset for preset in (*pinned, *self.named)}.values())

    def read_again(self) -> "Offers":
        """Returns the offers of the file as it is now. Raises ArgumentError if it is wrong, or lacks a named preset."""
        library = self.library.read_again()
        offers = Offers(library, [self._anew(preset, library) for preset in self.named], self._has_own_file)
        for preset in self.by_name.values():
            if not preset.where:  # it is on disk or was pulled, and the file doesn't name it
                offers.add(self._anew(preset, library))
        return offers

    def find(self, name: str, used: Collection[str]) -> Preset | None:
        """Returns the offer that a client's name means. `used` is as for `rescan`."""
        return preset_named(name, self.by_name if name in self.by_name else self.rescan(used))

    def rescan(self, used: Collection[str]) -> dict[str, Preset]:
        """Returns the offers, as models come and go on disk. A preset stays, and so do the `used` names."""
        if not self.named:
            listed = self.on_disk()
            kept = {*used, *self.library.presets}
            with self._lock:
                staying = {name: preset for name, preset in self.by_name.items() if preset.name in kept}
                self.by_name = staying | {name: preset for name, preset in listed.items() if name not in staying}
        return self.by_name

    def on_disk(self) -> dict[str, Preset]:
        """Returns the models that `llmrun ls` shows, by name and alias."""
        on_disk = [self.library.plain_preset(each.name, each.path, each.aliases) for each in self.library.on_disk()]
        return {alias: each for each in on_disk for alias in each.aliases} | {each.name: each for each in on_disk}

    def add(self, preset: Preset) -> None:
        """Offers a model under those of its names that are free."""
        with self._lock:
            free = {name: preset for name in (preset.name, *preset.aliases) if name not in self.by_name}
            self.by_name = self.by_name | free

    def remove_file(self, path: object) -> None:
        """Stops offering a deleted file, but for the presets that name it."""
        with self._lock:
            self.by_name = {
                name: preset
                for name, preset in self.by_name.items()
                if preset.model != path or preset.name in self.library.presets
            }

    def _default_name(self, offers_presets: bool) -> str | None:
        """Returns the model that answers to unknown names: the presets' default, or the only one that was named."""
        if (offers_presets or len(self.named) > 1) and self.library.default in self.by_name:
            return self.library.default
        is_lone = len({preset.name for preset in self.by_name.values()}) == 1
        return self.named[0].name if self.named and is_lone else None

    def _anew(self, preset: Preset, library: Library) -> Preset:
        """Returns a preset as the new library has it. One that was renamed, as by --alias, keeps its names."""
        if not preset.where:
            return library.plain_preset(preset.name, preset.model, preset.aliases)
        edited = next((each for each in library.presets.values() if each.where == preset.where), None)
        if not edited:
            raise ArgumentError(f"{preset.where}It is gone, but was named at the start. Put it back, or start again.")
        return edited if edited.name == preset.name else replace(edited, name=preset.name, aliases=preset.aliases)


def preset_named(name: str, presets: dict[str, Preset]) -> Preset | None:
    match = matching_name(name, presets)
    return None if match is None else presets[match]
