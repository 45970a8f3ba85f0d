"""Has the planning child process make one plan, for the workers that are there and beside a pool's other models."""

import collections
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llmrun.cluster.client import sessions
from llmrun.cluster.client.registry import Availability
from llmrun.config.sequences import ONE_SEQUENCE
from llmrun.errors import AbsentWorkerError, EngineError, Error, KilledError, ModelError, StalledError, WorkerError
from llmrun.planning.job import PlanJob
from llmrun.planning.search.eviction import Resident
from llmrun.toolchain import provision
from llmrun.types.devices import remote_devices
from llmrun.types.plans import Plan

_PATIENCE = 4  # times the usual deadlines, since steps of one size take very different times on the timed models

# llama.cpp aborts with this, even in a dry run. Vulkan's buffers hold 4 GiB or less.
_UNUSABLE_CACHE = re.compile(r"pre-allocated tensor \(cache_.* in a buffer \((\S+)\) that cannot run")

_log = logging.getLogger("llmrun.progress")


@dataclass(frozen=True)
class Neighbours:
    """The other models of a pool that hold memory."""

    staying: Sequence[Resident] = ()
    leaving: Sequence[Resident] = ()  # the plan is made as if these were gone

    @property
    def workers(self) -> set[str]:
        """Returns their plain workers, which answer nobody but the model that they hold."""
        return {name for model in (*self.staying, *self.leaving) for name in model.workers}

    def counted_in(self, job: PlanJob, caps: Mapping[str, int]) -> PlanJob:
        """Returns the job with what the neighbours hold, and with at most `caps` bytes on the devices that it names."""
        held = collections.Counter[str]()
        freeable = collections.Counter[str]()
        for model in self.staying:
            held.update(model.planned_bytes)
            freeable.update(model.held_bytes)
            freeable.subtract(model.planned_bytes)  # an emptied cache will be taken again
        for model in self.leaving:
            freeable.update(model.held_bytes)
        kept_names = {name for model in self.staying for name in model.workers}
        kept_workers = [worker for worker in job.workers if worker.name in kept_names]
        no_room = {device.name: 0 for device in remote_devices(kept_workers)}
        if self.leaving and not job.is_final:  # no model is unloaded just to give this one more sequences
            job = replace(job, sequences=ONE_SEQUENCE)
        return replace(job, silent=tuple(self.workers), learned={**caps, **no_room}, held=held, freeable=freeable)


def make_plan(job: PlanJob, availability: Availability) -> Plan:
    """Returns the plan. If the model doesn't fit while workers are away, raises AbsentWorkerError with their names."""
    try:
        plan = _run_with_or_without_drafter(job)
    except EngineError as error:
        if refusal := _UNUSABLE_CACHE.search(str(error)):
            raise ModelError(
                f"{refusal[1]} can't compute with this KV cache: one layer's part is larger than its driver allows for "
                "a buffer, or of a type that it lacks. Use a shorter context (-c), or other types (-ctk, -ctv)."
            ) from None
        raise
    except ModelError as error:
        absent = availability.absent
        if not absent:
            raise
        names = " and ".join(absent)
        raise AbsentWorkerError(f"{availability.absence_reasons}\nWithout {names}: {error}", absent) from None
    return availability.noted_in(plan)


def _run_with_or_without_drafter(job: PlanJob) -> Plan:
    """llama.cpp aborts on some heads that don't suit their model, which must not keep the model itself from running."""
    try:
        return run(job)
    except EngineError as error:
        if isinstance(error, KilledError | StalledError) or not job.has_found_drafter:
            raise
        _log.debug("Planning with the drafter failed.", exc_info=True)
    plan = run(job.without_drafter())
    return replace(plan, notes=(*plan.notes, f"{job.drafter_name} is left out, since llama.cpp fails on it."))


def run(job: PlanJob) -> Plan:
    """Returns the plan. Raises ModelError if the model doesn't fit, and WorkerError if a worker fails meanwhile."""

    def on_progress(progress: str | Error) -> None:
        if isinstance(progress, StalledError):
            raise WorkerError(f"{progress} It was being timed. Restart it.")
        if isinstance(progress, Error):  # the child is stuck, and can't raise it itself
            raise progress
        _log.info("%s", progress)

    session = sessions.new_session("a speed test", _PATIENCE)
    try:
        plan: Plan = provision.call(
            "llmrun.cluster.planning_process", "plans the placement", (job, session), on_progress
        )
    finally:
        sessions.note_ended(session)
    return plan
