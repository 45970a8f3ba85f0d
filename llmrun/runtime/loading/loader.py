"""Plans a model's loads, and tries one again that ran out of memory, lost a worker or was killed."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from llmrun.cluster.client.registry import Answers, Availability, WorkerRegistry
from llmrun.config.load_options import LoadOptions
from llmrun.engine.protocol import Load, Ready
from llmrun.errors import (
    AbsentWorkerError,
    EngineError,
    Error,
    KilledError,
    LostWorkerError,
    ModelError,
    OutOfMemoryError,
    StalledError,
    WorkerError,
)
from llmrun.planning.job import PlanJob
from llmrun.runtime.header_checks import checked_header, draft_header, suited
from llmrun.runtime.loading.engine_client import EngineClient
from llmrun.runtime.planner_client import Neighbours, make_plan
from llmrun.toolchain import provision
from llmrun.types.plans import Plan

_REPLANS = _RETRIES = 4
_PAIRED_PATIENCE = 8  # heartbeats watch those, and other clients may slow them

_log = logging.getLogger("llmrun")


class Loader:
    def __init__(
        self,
        path: Path,
        draft: Path | None,
        options: LoadOptions,
        settled: Plan | None,
        registry: WorkerRegistry | None,
    ) -> None:
        self.header = checked_header(path, options)
        self._draft = draft_header(draft, self.header) if draft else None
        self.options = options = suited(options, self.header)
        self._settled = settled
        self.registry = registry or WorkerRegistry(options)
        self.has_begun = False  # so the model is known to fit when all its workers are there
        self.least_context: Callable[[], int] = lambda: 0  # that the open requests need
        # A later load, after an unload or a crash, must not shorten the context under a program's feet.
        self._context, self._context_is_makeshift = options.context, False
        self._patience = 1.0

    def check(self) -> None:
        """That llama.cpp can read the files, without loading them."""
        try:
            provision.call("llmrun.planning.load_check", "checks the file", (self.header, self.options))
        except EngineError as error:
            raise ModelError(f"llama.cpp can't load {self.header.path}. {error}") from None

    def start(
        self, neighbours: Neighbours, adopt: Callable[[EngineClient | None], None], name: str
    ) -> tuple[EngineClient, Ready]:
        """`adopt` hears of each attempt and then of its engine, and raises if the load is no longer wanted."""
        learned: dict[str, int] = {}
        started, replans, retries, shortage = time.monotonic(), 0, 0, None
        while True:
            adopt(None)
            self.registry.last = availability = self._availability(neighbours, self.registry.unsteady(started))
            plan = None
            try:
                plan = self._plan(availability, neighbours, learned)
                if shortage:
                    _log.warning("%s had less memory than planned. The new plan: %s.", shortage.device, plan)
                for note in plan.notes:
                    _log.warning("%s", note)
                self.has_begun, shortage = True, None
                patience = self._patience * (1 if plan.recipe.options.params.rpc else _PAIRED_PATIENCE)
                adopt(engine := EngineClient(Load(self.header, plan, self._draft, patience), name))
                ready = engine.wait_ready()
            except AbsentWorkerError:
                raise
            except (ModelError, OSError) as error:
                if not plan and shortage:
                    again = f"Planning again with less on {shortage.device} failed."
                    raise ModelError(f"{shortage}\n{again} {error}") from None
                if not (plan and isinstance(error, OutOfMemoryError)) or (replans := replans + 1) > _REPLANS:
                    raise
                shortage = _learn(plan, error, learned)
            except (EngineError, WorkerError) as error:
                adopt(None)
                cause, is_explained = self.diagnose(error, plan, neighbours)
                may_pass = is_explained or isinstance(error, WorkerError | KilledError | StalledError)
                if not may_pass or (retries := retries + 1) > _RETRIES:
                    raise cause from None
                _log.warning("%s\nLoading %s again.", cause, name)
            else:
                if not self._context or plan.context > self._context:
                    self._context, self._context_is_makeshift = plan.context, bool(availability.absent)
                self._context_is_makeshift &= bool(availability.absent)
                return engine, ready

    def plan(self, neighbours: Neighbours) -> Plan:
        return self._plan(self.registry.call(self.options, neighbours.workers), neighbours, {})

    def missing(self) -> list[str]:
        return self.registry.missing(self.options)

    def diagnose(self, error: Error, plan: Plan | None, neighbours: Neighbours | None = None) -> tuple[Error, bool]:
        """Once an engine has ended: the best account of why, and whether a worker is gone."""
        present = {each.name for each in self.registry.last.present} - (neighbours or Neighbours()).workers
        if lost := self.registry.diagnose(error, plan.recipe.workers if plan else present):
            is_named = isinstance(error, LostWorkerError)
            return error if is_named else WorkerError(f"A worker was lost. {' '.join(map(str, lost.values()))}"), True
        if isinstance(error, StalledError):  # all answer, so one may only have been slow
            self._patience *= 2
        return error, False

    def _availability(self, neighbours: Neighbours, shunned: Answers) -> Availability:
        try:
            return self.registry.call(self.options, neighbours.workers, shunned)
        except AbsentWorkerError as error:
            self.registry.last = Availability(self.options, (), error.absent)
            raise

    def _plan(self, availability: Availability, neighbours: Neighbours, learned: Mapping[str, int]) -> Plan:
        settled = None if availability.fell_back else self._settled

        def plan_with(context: int | None) -> Plan:
            job = PlanJob(
                self.header, replace(availability.options, context=context), availability.present, self._draft
            )
            job = replace(job, settled=True, output=settled.recipe.output) if settled else job
            plan = make_plan(neighbours.counted_in(job, learned), availability)
            return replace(plan, unused=settled.unused, predicted=settled.predicted) if settled else plan

        if not self._context or self.options.context is not None:
            return plan_with(self.options.context)
        if self._context_is_makeshift:  # chosen while a worker was away
            with contextlib.suppress(AbsentWorkerError, ModelError):
                if (plan := plan_with(None)).context >= self._context:
                    return plan
        try:
            return plan_with(self._context)
        except AbsentWorkerError:
            if (plan := plan_with(None)).context < min(self.least_context(), self._context):
                raise
        note = f"Until {' or '.join(availability.absent)} is back, the context is {plan.context}, not {self._context}."
        return replace(plan, notes=(*plan.notes, note))


def _learn(failed: Plan, error: OutOfMemoryError, learned: dict[str, int]) -> OutOfMemoryError:
    """Lowers a cap. Returns the error with its device's name."""
    devices = {each.name: each for each in failed.devices}
    gpus = [each for each in failed.devices[1:] if each.name.partition("/")[0] not in failed.recipe.workers]
    fullest = min(gpus, key=lambda each: each.budget_bytes - each.used_bytes, default=failed.devices[0])
    device = devices.get(error.device, fullest)
    learned[device.name] = int(device.used_bytes * error.share)
    return OutOfMemoryError(str(error), device.name)
