"""Does the slow work that a model's lifecycle asks for, each job on a thread of its own: rendering and probing."""

import logging
import threading
from collections.abc import Callable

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
    """Starts a job. It posts exactly one result, also if it fails, since the lifecycle waits for that."""

    def run() -> None:
        try:
            result = _result(job, registry)
        except Exception as error:
            result = _failed_result(job, error)
        post(result)

    try:
        threading.Thread(target=run, name="llmrun_job", daemon=True).start()
    except RuntimeError as error:  # the system has no thread left, or the interpreter is ending
        post(_failed_result(job, error))


def _result(job: Job, registry: WorkerRegistry) -> JobResult:
    match job:
        case RenderRequests():
            return Rendered(job.spec, {id: _rendering_or_error(render, job.spec) for id, render in job.renders.items()})
        case ProbeAbsentWorkers():
            return AbsentWorkersProbed(job.job_id, registry.has_any_returned(job.absent))
        case ProbeMissingWorkers():
            if job.with_present:
                registry.answering(registry.paired_present())
            up = registry.answering(registry.missing(job.spec.load_options))
            return MissingWorkersProbed(job.job_id, {name: registry.losses(name) for name in up})
        case Replan():
            itself = Neighbours(leaving=[resident(job.plan, False, False, 0)])
            availability = registry.probe(job.spec.load_options, itself.workers)
            plan = plan_load(job.spec, job.history, availability, itself)
            is_same = str(plan) == str(job.plan)  # as when a worker in use has a higher limit, which isn't needed
            used = frozenset(() if is_same else plan.recipe.workers)
            registry.accept_limits(job.considered - used)
            return Replanned(job.job_id, job.considered, used)


def _failed_result(job: Job, error: Exception) -> JobResult:
    _log.debug("A background job failed.", exc_info=error)
    match job:
        case RenderRequests():
            failure = EngineError(f"The request could not be written for the new model: {error!r}. Send it again.")
            return Rendered(job.spec, dict.fromkeys(job.renders, failure))
        case ProbeAbsentWorkers():
            return AbsentWorkersProbed(job.job_id, has_returned=False)
        case ProbeMissingWorkers():
            return MissingWorkersProbed(job.job_id, {})
        case Replan():
            return Replanned(job.job_id, job.considered, None)


def _rendering_or_error(render: Render, spec: ModelSpec) -> Rendering | Error:
    try:
        return render(spec)
    except Error as error:
        return error
