"""Defines `llmrun.load`, which makes a Model from a name, a path or a plan."""

from collections.abc import Iterable
from typing import Any, Unpack

from llmrun.config.counterparts import check_keywords
from llmrun.config.load_options import OPTION_NAMES
from llmrun.config.model_params import ModelParams
from llmrun.errors import ArgumentError
from llmrun.rpc.probe import probe
from llmrun.runtime.keywords import LoadKeywords
from llmrun.runtime.local_model import LocalModel, SharedSupervisor
from llmrun.runtime.model import Model
from llmrun.runtime.model_spec import model_spec_of
from llmrun.runtime.supervisor import Supervisor
from llmrun.store.library import Library, PathName
from llmrun.types.plans import Plan


def load(
    model: PathName | Plan | None = None,
    *,
    params: ModelParams | None = None,
    presets: PathName | None = None,
    models_dir: PathName | Iterable[PathName] | None = None,
    **options: Unpack[LoadKeywords],
) -> Model:
    """Fetches the model if need be, and starts an engine for it. With no model, it is the catalogue's default.

    The options are the keywords that docs/options.md lists, such as `context`, `memory` and each field of ModelParams.
    A Plan brings its own. `presets` and `models_dir` add to the names that `model` may be.
    """
    loaded = unloaded(model, params=params, presets=presets, models_dir=models_dir, **options)
    try:
        loaded.load()
    except BaseException:
        loaded.close()
        raise
    return loaded


def unloaded(
    model: PathName | Plan | None,
    *,
    params: ModelParams | None = None,
    presets: PathName | None = None,
    models_dir: PathName | Iterable[PathName] | None = None,
    **keywords: Any,
) -> Model:
    """Returns a model that is fetched but not loaded. Its first request loads it."""
    check_keywords("load option", keywords, OPTION_NAMES)
    library = Library(presets, models_dir)
    if isinstance(model, Plan):
        if params or keywords or presets or models_dir:
            raise ArgumentError("A Plan already holds every option. Give the options to llmrun.plan instead.")
        recipe = model.recipe
        options = recipe.given_settings.applied_to(recipe.options) if recipe.given_settings else recipe.options
        spec = model_spec_of(recipe.model, options, dict(recipe.settings), given_plan=model)
        return LocalModel(SharedSupervisor(Supervisor(recipe.name, spec)), library)
    preset = library.resolve(model)
    options = library.with_draft_resolved(preset.options(params, keywords))
    probe(options.params.rpc)  # planning probes too, but a download would come first
    spec = model_spec_of(preset.model, options, preset.settings)
    return LocalModel(SharedSupervisor(Supervisor(preset.name, spec)), library)
