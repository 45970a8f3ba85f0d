"""Loads a model, and tries again if the load ran out of memory, lost a worker or was killed."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from llmrun.cluster.client import sessions
from llmrun.cluster.client.registry import Availability
from llmrun.engine.protocol import Load, Ready
from llmrun.errors import (
    AbsentWorkerError,
    EngineError,
    Error,
    HandOverError,
    KilledError,
    LostWorkerError,
    ModelError,
    OutOfMemoryError,
    RequiredWorkerError,
    StalledError,
    StrayTicketError,
    WorkerError,
)
from llmrun.runtime.holders import name_holders
from llmrun.runtime.loading.load_planner import after_load, plan_load
from llmrun.runtime.loading.owner import Owner
from llmrun.runtime.loading.pool_admission import Ticket
from llmrun.runtime.model_spec import LoadHistory, ModelSpec
from llmrun.runtime.planner_client import Neighbours
from llmrun.toolchain import provision
from llmrun.types.plans import Plan, bytes_without_projector, drafter_noun

_MOST_REPLANS = 4  # after running out of memory
_MOST_RETRIES = 4  # after losing a worker or the process
_PASSING_ERRORS = (WorkerError, KilledError, StalledError, StrayTicketError)

_log = logging.getLogger("llmrun")


def check_loadable(spec: ModelSpec) -> None:
    """Raises ModelError unless llama.cpp can read the files' headers, tokenizer and adapters. It loads no weights."""
    try:
        provision.call("llmrun.planning.load_check", "checks the file", (spec.header, spec.load_options))
    except EngineError as error:
        raise ModelError(f"llama.cpp can't load {spec.header.path}. {error}") from None


class Loader:
    """Makes the attempts of one load, on the engine thread. `history` follows what they teach."""

    def __init__(self, owner: Owner, spec: ModelSpec, history: LoadHistory, ticket: Ticket) -> None:
        self.history = history
        self._owner = owner
        self._registry = owner.registry
        self._spec = spec
        self._ticket = ticket
        self._started_at = time.monotonic()
        self._caps: dict[str, int] = {}  # in bytes, for the devices that have run out of memory
        self._shortage: OutOfMemoryError | None = None  # that the next plan must avoid
        self._taken_workers: set[str] = set()  # by the pool's other models

    def load(self, start_engine: Callable[[Load], Ready]) -> Ready:
        """Returns once `start_engine` has succeeded. Raises AbsentWorkerError if waiting for a worker may help."""
        try:
            return self._load_with_retries(start_engine)
        except (ModelError, AbsentWorkerError) as error:
            reported = self._with_full_workers(error)
            name_holders(reported, self._registry.last.present if reported is error else ())
            raise reported from None

    def diagnose(self, error: Error, plan: Plan | None) -> tuple[Error, bool]:
        """Returns the best account of why an engine or a planner has died, and whether a worker is gone."""
        if plan:
            suspects = list(plan.recipe.workers)
        else:
            suspects = [worker.name for worker in self._registry.last.present if worker.name not in self._taken_workers]
        if lost := self._registry.find_lost(error, suspects):
            if not isinstance(error, HandOverError) and all(isinstance(each, HandOverError) for each in lost.values()):
                error = next(iter(lost.values()))
            elif not isinstance(error, LostWorkerError):
                causes = " ".join(map(str, lost.values()))
                error = WorkerError(f"A worker was lost. {causes}")
            return error, True
        if isinstance(error, StalledError):  # all answer, so one may only have been slow
            self.history = replace(self.history, patience=2 * self.history.patience)
        if isinstance(error, StrayTicketError):
            self.history = replace(self.history, uses_tickets=False)
            error = StrayTicketError(f"{error} From now on, this model runs one step at a time.")
        if plan and self._blames_drafter(error, plan):
            self.history = replace(self.history, uses_found_drafter=False)
            error = EngineError(f"{error}\nThat may be due to the {drafter_noun(plan)}, which is left out from now on.")
        return error, False

    def _blames_drafter(self, error: Error, plan: Plan | None) -> bool:
        """Tells whether a drafter that nobody asked for may have caused a fault of the engine's own."""
        has_found_drafter = bool(plan and plan.drafter) and not self._spec.options.named_draft
        return has_found_drafter and isinstance(error, EngineError) and not isinstance(error, _PASSING_ERRORS)

    def _load_with_retries(self, start_engine: Callable[[Load], Ready]) -> Ready:
        replans = 0
        retries = 0
        while True:
            plan = None
            try:
                plan = self._reserve()
                ready = start_engine(self._load_of(plan))
            except (AbsentWorkerError, RequiredWorkerError):
                raise
            except OutOfMemoryError as error:
                replans += 1
                if plan is None or replans > _MOST_REPLANS:
                    raise ModelError(str(error)) from None
                self._lower_cap(plan, error)
            except (EngineError, WorkerError) as error:
                self._ticket.check_wanted()
                cause, lost_worker = self.diagnose(error, plan)
                retries += 1
                may_pass = lost_worker or isinstance(error, _PASSING_ERRORS) or self._blames_drafter(error, plan)
                if not may_pass or retries > _MOST_RETRIES:
                    raise cause from None
                _log.warning("%s\nLoading %s again.", cause, self._owner.name)
            else:
                self.history = after_load(self.history, plan, self._registry.last)
                return ready

    def _reserve(self) -> Plan:
        """Returns the plan of the next attempt, for which the pool has made room."""
        shortage = self._shortage
        self._shortage = None
        try:
            plan = self._ticket.reserve(self._plan_beside)
        except (ModelError, OSError) as error:
            if not shortage:
                raise
            raise ModelError(f"{shortage}\nPlanning again with less on {shortage.device} failed. {error}") from None
        if shortage:
            _log.warning("%s had less memory than planned. The new plan: %s.", shortage.device, plan)
        for note in plan.notes:
            _log.warning("%s", note)
        self.history = replace(self.history, has_planned=True)
        return plan

    def _plan_beside(self, neighbours: Neighbours) -> Plan:
        options = self._spec.load_options
        self._taken_workers = neighbours.workers
        try:
            availability = self._registry.probe(options, neighbours.workers, self._registry.unsteady(self._started_at))
        except AbsentWorkerError as error:
            self._registry.last = Availability(options, (), error.absent)
            raise
        self._registry.last = availability
        needed_tokens = self._owner.state.needed_tokens
        return plan_load(self._spec, self.history, availability, neighbours, self._caps, needed_tokens)

    def _load_of(self, plan: Plan) -> Load:
        session = sessions.new_session(self._owner.name, self.history.patience)
        return Load(self._spec.header, plan, session, self._spec.drafter.model, self.history.uses_tickets)

    def _lower_cap(self, failed: Plan, error: OutOfMemoryError) -> None:
        """Caps the device that ran out of memory. Where llama.cpp names none, that is the fullest local GPU."""
        host, *others = failed.devices
        local_gpus = [device for device in others if device.name.partition("/")[0] not in failed.recipe.workers]
        fullest = min(local_gpus, key=lambda device: device.budget_bytes - device.used_bytes, default=host)
        device = next((device for device in failed.devices if device.name == error.device), fullest)
        self._caps[device.name] = int(bytes_without_projector(device) * error.share)
        self._shortage = OutOfMemoryError(str(error), device.name)

    def _with_full_workers(self, error: ModelError | AbsentWorkerError) -> Error:
        """Returns the error to report. If a model that has run now finds a worker's memory taken, it waits for that."""
        full = self._registry.full_workers(self.history.plan) if self.history.plan else {}
        if not full:
            return error
        absent = error.absent if isinstance(error, AbsentWorkerError) else {}
        return AbsentWorkerError("\n".join(map(str, (*full.values(), error))), {**absent, **full})
