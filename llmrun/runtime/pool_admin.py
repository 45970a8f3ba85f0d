"""Gives the server what it needs of a Pool beyond the public API."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from llmrun.errors import ArgumentError, Error
from llmrun.runtime.holders import Holding
from llmrun.runtime.model import Model
from llmrun.runtime.offers import preset_named
from llmrun.runtime.plan import plan_of
from llmrun.runtime.pool import Pool
from llmrun.store.client_names import source_of
from llmrun.store.fetch import fetch_source, path_on_disk
from llmrun.store.presets import Preset
from llmrun.types.plans import Plan


def is_closed(pool: Pool) -> bool:
    return pool._models.is_closed


def presets_error(pool: Pool) -> str | None:
    """Reads the file of presets again if it has changed, and returns why its content is not in use, if it isn't."""
    pool._current_offers()
    return pool._presets_error


def default_name(pool: Pool) -> str | None:
    """Returns the name of the model that answers unknown names, if there is one."""
    offers = pool._current_offers()
    return offers.by_name[offers.default].name if offers.default in offers.by_name else None


def find_model(pool: Pool, name: str, file: str | None = None, is_preset: bool = False) -> Model:
    """Returns the model of that name, and never the default in its place. Raises UnknownModelError without one.

    With a `file`, the model must have those weights. It may then have another name, unless it or the wanted model
    `is_preset`, and so may have options of its own.
    """
    named = pool._current_offers().find(name, pool._models.by_name())
    candidates = [named] if named else []
    if file is not None:
        used = pool._models.by_name()
        plain = [] if is_preset else [each for each in pool._rescan().values() if not each.has_own_options]
        plain.sort(key=lambda each: each.name not in used)
        candidates = [each for each in (*candidates, *plain) if _file_of(pool, each) == file]
    if not candidates:
        raise pool._unknown(name)
    return pool.get(candidates[0].name)


def plan_in(pool: Pool, name: str) -> Plan:
    """Returns how a model would be placed once the pool had unloaded the others, but for the pinned ones."""
    offers = pool._current_offers()
    preset = offers.find(name, pool._models.by_name())
    if not preset:
        raise pool._unknown(name)
    statuses = [each for each in pool.status() if not each["pinned"] or each["name"] == preset.name]
    options = offers.library.with_draft_resolved(pool._models.options_of(preset))
    return plan_of(preset, options, Holding.of_statuses("This server", statuses))


def pull_into(pool: Pool, name: str) -> None:
    """Fetches a model unless it is here, and has the pool offer it. The name is never taken for a path."""
    offers = pool._current_offers()
    preset = offers.find(name, pool._models.by_name()) or preset_named(name, offers.on_disk())
    if not preset or (isinstance(preset.model, Path) and not preset.model.exists()):
        path = fetch_source(source_of(name))
        preset = preset_named(name, offers.on_disk()) or offers.library.plain_preset(name, path)
    # This fetches what a preset names, and refuses a file that is no model.
    pool._models.prepare(preset, offers.library, may_fetch=True)
    pool._current_offers().add(preset)


@contextlib.contextmanager
def withdrawing(pool: Pool, path: Path) -> Iterator[None]:
    """Unloads the models that read a file, for the block to delete it, and then forgets them. A preset stays on offer.

    Raises BusyError if one has a request open, and ArgumentError if the pool's readiness depends on one.
    """
    readers = pool._models.readers_of(path)
    if needed := next((model for model in readers if model in pool._preloaded()), None):
        raise ArgumentError(f"The server was started with {needed.name}. Stop it, and then use `llmrun rm`.")
    for model in readers:
        model.unload()
    yield
    pool._offers.remove_file(path)
    pool._models.forget(readers)


def _file_of(pool: Pool, preset: Preset) -> str | None:
    if model := pool._models.by_name().get(preset.name):
        return os.path.realpath(model.info().path)
    with contextlib.suppress(Error):
        if path := path_on_disk(pool._offers.library.prefer_external(preset.model)):
            return os.path.realpath(path)
    return None
