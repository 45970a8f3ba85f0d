"""Defines `llmrun.plan`, which shows how a model would be loaded."""

import collections
import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from llmrun.chat.images.markers import NO_PROJECTOR
from llmrun.cluster.client.registry import WorkerRegistry
from llmrun.config import checks
from llmrun.config.counterparts import check_keywords
from llmrun.config.cpu_settings import CpuSettings
from llmrun.config.load_options import OPTION_NAMES, LoadOptions
from llmrun.config.model_params import ModelParams
from llmrun.errors import ModelError, SilentWorkerError, WorkerError
from llmrun.planning.job import PlanJob
from llmrun.planning.profile.profile_cache import recall_worker, remember_worker
from llmrun.rpc.probe import DEADLINE_S, probe_each
from llmrun.runtime.drafters import drafter_of
from llmrun.runtime.gpu_layers import without_idle_gpu_layers
from llmrun.runtime.header_checks import checked_header, suited
from llmrun.runtime.holders import Holding, holdings_of_servers, name_holders
from llmrun.runtime.keywords import LoadKeywords
from llmrun.runtime.planner_client import make_plan
from llmrun.runtime.projectors import projector_for
from llmrun.store.fetch import path_on_disk
from llmrun.store.library import Library, PathName
from llmrun.store.presets import Preset
from llmrun.store.preview import preview
from llmrun.types.plans import Plan
from llmrun.types.workers import Worker

_KNOWN_WORKER_DEADLINE_S = 1.0


def plan(
    model: PathName | None = None,
    *,
    params: ModelParams | None = None,
    presets: PathName | None = None,
    models_dir: PathName | Iterable[PathName] | None = None,
    retime: bool = False,
    **options: Unpack[LoadKeywords],
) -> Plan:
    """Returns how `load` would place a model, and how fast it would be. It downloads only headers, and loads nothing.

    The options are `load`'s. With `retime`, devices are timed again although their speed is remembered.
    If a server of this user's has the model loaded, the memory that it holds for that counts as free.
    """
    check_keywords("load option", options, OPTION_NAMES)
    library = Library(presets, models_dir)
    preset = library.resolve(model)
    checked = library.with_draft_resolved(preset.options(params, options))
    return plan_of(preset, checked, _own_holdings(preset), checks.flag("retime", retime))


def plan_of(preset: Preset, checked: LoadOptions, counted_free: Sequence[Holding], retime: bool = False) -> Plan:
    """Plans a preset with these options, as if the models that are `counted_free` were unloaded."""
    checked = without_idle_gpu_layers(checked)
    freeable = collections.Counter[str]()
    for holding in counted_free:
        freeable.update(holding.held_bytes)
    workers, silent = _workers_even_if_busy(checked)
    availability = WorkerRegistry(checked).availability(checked, {each.name: each for each in workers})
    checked = availability.options
    with _scratch_folder() as scratch, _scratch_folder() as draft_scratch:
        seen = preview(preset.model, scratch)
        header = checked_header(seen.path, checked)
        draft_path = None
        if checked.named_draft:
            draft_seen = preview(checked.named_draft, draft_scratch)
            draft_path = draft_seen.path
            checked = replace(checked, draft_model=draft_seen.reference)
        draft, head = drafter_of(header, draft_path, checked)
        vision = projector_for(header, checked)
        job = PlanJob(
            header,
            suited(checked, header),
            availability.present,
            draft,
            silent,
            predict=True,
            afresh=retime,
            freeable=freeable,
            quant_bytes=seen.quant_bytes,
            head=head,
            projector=vision.projector,
        )
        try:
            result = make_plan(job, availability)
        except (ModelError, WorkerError) as error:
            name_holders(error, availability.present, counted_free)
            raise
    busy = (f"Worker {name} is busy or off, so this plan goes by what is known of it from before." for name in silent)
    recipe = replace(result.recipe, model=seen.reference, name=preset.name, settings=tuple(preset.settings.items()))
    recipe = replace(recipe, given_settings=CpuSettings.of(checked))
    is_mismatch = checked.mmproj is None and not vision.projector and vision.why_none != NO_PROJECTOR
    blind = [f"The model will see no images: {vision.why_none}"] if is_mismatch else []
    freed = (f"{holding}. This plan counts that as free, and goes by its own options." for holding in counted_free)
    return replace(result, notes=(*seen.notes, *busy, *freed, *result.notes, *blind), _recipe=recipe)


def _own_holdings(preset: Preset) -> list[Holding]:
    """Returns the loaded model that a plan is for, if any. Of several with the same file, the name decides."""
    path = path_on_disk(preset.model)
    same = [
        each for each in holdings_of_servers() if path and each.path and Path(each.path).resolve() == path.resolve()
    ]
    return sorted(same, key=lambda each: preset.name not in each.names)[:1]


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder for headers. An error names a file in it without the folder, which is gone by then."""
    with tempfile.TemporaryDirectory(prefix="llmrun-") as folder:
        try:
            yield Path(folder)
        except ModelError as error:
            error.args = (str(error).replace(folder + os.sep, ""), *error.args[1:])
            raise


def _workers_even_if_busy(options: LoadOptions) -> tuple[tuple[Worker, ...], tuple[str, ...]]:
    """Returns all the plain workers, and the names of those that didn't answer and count as they were last seen."""
    names = options.params.rpc
    known = {name: recall_worker(name) for name in names}
    answers = probe_each(names, _KNOWN_WORKER_DEADLINE_S if all(known.values()) else DEADLINE_S)
    workers = []
    silent = []
    failures = []
    for name, answer in zip(names, answers, strict=True):
        if isinstance(answer, Worker):
            remember_worker(answer)
            workers.append(answer)
        elif not isinstance(answer, SilentWorkerError):
            failures.append(str(answer))
        elif worker := known[name] or _from_cap(name, options):
            workers.append(worker)
            silent.append(name)
        else:
            failures.append(f"{answer} To plan for it anyway, give its memory: --memory {name}=SIZE.")
    if failures:
        raise WorkerError("\n".join(failures))
    return tuple(workers), tuple(silent)


def _from_cap(name: str, options: LoadOptions) -> Worker | None:
    """Returns a stand-in for an unknown worker that has a `--memory` cap, with so much room that the cap decides."""
    cap = dict(options.memory).get(name)
    return None if cap is None else Worker(name, name, ((2 * cap, 2 * cap),))
