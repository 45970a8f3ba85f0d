"""Does the slow work that a model's lifecycle asks for, each job on a thread of its own: rendering and probing."""

import logging
import threading
from collections.abc import Callable, Iterator

from llmrun.cluster.client.registry import WorkerRegistry
from llmrun.errors import EngineError, Error
from llmrun.planning.search.eviction import resident
from llmrun.runtime.lifecycle.effects import Job, ProbeAbsentWorkers, ProbeMissingWorkers, RenderRequests, Replan
from llmrun.runtime.lifecycle.messages import (
    AbsentWorkersProbed,
    JobResult,
    MissingWorkersProbed,
    Render,
    Rendered,
    Rendering,
    Replanned,
)
from llmrun.runtime.loading.load_planner import plan_load
from llmrun.runtime.model_spec import ModelSpec
from llmrun.runtime.planner_client import Neighbours

_log = logging.getLogger("llmrun")


def start(job: Job, registry: WorkerRegistry, post: Callable[[JobResult], None]) -> None:
    """Starts a job. It always posts its results, also if it fails, since the lifecycle waits for them."""

    def run() -> None:
        try:
            for result in _results(job, registry):
                post(result)
        except Exception as error:
            post_failure(error)

    def post_failure(error: Exception) -> None:
        _log.debug("A background job failed.", exc_info=error)
        for result in _failed_results(job, error):
            post(result)

    try:
        threading.Thread(target=run, name="llmrun_job", daemon=True).start()
    except RuntimeError as error:  # the system has no thread left, or the interpreter is ending
        post_failure(error)


def _results(job: Job, registry: WorkerRegistry) -> Iterator[JobResult]:
    match job:
        case RenderRequests():
            for id, render in job.renders.items():
                yield Rendered(id, job.spec, _rendering_or_error(render, job.spec))
        case ProbeAbsentWorkers():
            yield AbsentWorkersProbed(job.job_id, registry.has_any_returned(job.absent))
        case ProbeMissingWorkers():
            if job.with_spares:
                registry.answering(registry.spares(job.plan.recipe.workers))
            up = registry.answering(registry.missing(job.spec.load_options))
            yield MissingWorkersProbed(job.job_id, {name: registry.losses(name) for name in up})
        case Replan():
            itself = Neighbours(leaving=[resident(job.plan, False, False, 0)])
            availability = registry.probe(job.spec.load_options, itself.workers)
            plan = plan_load(job.spec, job.history, availability, itself)
            yield Replanned(job.job_id, job.considered, frozenset(plan.recipe.workers))


def _failed_results(job: Job, error: Exception) -> Iterator[JobResult]:
    match job:
        case RenderRequests():
            for id in job.renders:
                yield Rendered(id, job.spec, _unexpected(error))
        case ProbeAbsentWorkers():
            yield AbsentWorkersProbed(job.job_id, has_returned=False)
        case ProbeMissingWorkers():
            yield MissingWorkersProbed(job.job_id, {})
        case Replan():
            yield Replanned(job.job_id, job.considered, None)


def _rendering_or_error(render: Render, spec: ModelSpec) -> Rendering | Error:
    try:
        return render(spec)
    except Error as error:
        return error
    except Exception as error:
        return _unexpected(error)


def _unexpected(error: Exception) -> Error:
    return EngineError(f"The request could not be written for the new model: {error!r}. Send it again.")
