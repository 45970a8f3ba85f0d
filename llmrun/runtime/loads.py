"""Plans a model's loads, and plans one again that ran out of memory."""

import collections
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmrun import child
from llmrun.devices import remote_devices
from llmrun.engine.protocol import Load, Ready
from llmrun.errors import EngineError, ModelError, OutOfMemoryError, WorkerError
from llmrun.measure.job import Job, run
from llmrun.measure.remembered import recall_worker, remember_worker
from llmrun.options import LoadOptions
from llmrun.placement.eviction import Resident
from llmrun.plans import Plan
from llmrun.rpc import probe
from llmrun.runtime.engine import Engine
from llmrun.runtime.headers import checked_header, draft_header

_REPLANS = 4

_log = logging.getLogger("llmrun")


@dataclass(frozen=True)
class Neighbours:
    """The other loaded models of a pool."""

    staying: Sequence[Resident] = ()
    leaving: Sequence[Resident] = ()  # plan as if these were gone


class Loads:
    def __init__(self, path: Path, draft: Path | None, options: LoadOptions, settled: Plan | None) -> None:
        self.header = checked_header(path, options)
        self._draft = draft_header(draft, self.header) if draft else None
        self._options, self._settled = options, settled

    def check(self) -> None:
        """That llama.cpp can read the files, without loading them."""
        try:
            child.call("llmrun.measure.check", "checks the file", (self.header.path, self._options))
        except EngineError as error:
            raise ModelError(f"llama.cpp can't load {self.header.path}. {error}") from None

    def start(self, neighbours: Neighbours, attempt: Callable[[Engine], Ready]) -> tuple[Engine, Ready]:
        learned: dict[str, int] = {}
        plan, replans = self.plan(neighbours), 0
        while True:
            for note in plan.notes:
                _log.warning("%s", note)
            engine = Engine(Load(self.header, plan, self._draft))
            try:
                ready = attempt(engine)
            except OutOfMemoryError as error:
                if (replans := replans + 1) > _REPLANS:
                    raise
                plan = self._after(plan, error, neighbours, learned)
            else:
                # A later load, after an unload or a crash, must not shorten the context under a program's feet.
                self._options = replace(self._options, context=plan.context)
                return engine, ready

    def plan(self, neighbours: Neighbours, learned: dict[str, int] | None = None) -> Plan:
        job = self._job(neighbours, learned or {})
        if settled := self._settled:
            result = run(replace(job, settled=True, output=settled.recipe.output))
            return replace(result, unused=settled.unused, predicted=settled.predicted)
        return run(job)

    def _job(self, neighbours: Neighbours, learned: dict[str, int]) -> Job:
        # A plain worker answers nobody but the model that it holds.
        taken = {name for each in (*neighbours.staying, *neighbours.leaving) for name in each.workers}
        names = self._options.params.rpc
        workers = {each.name: each for each in probe([name for name in names if name not in taken])}
        for worker in workers.values():
            remember_worker(worker)
        for name in taken.intersection(names):
            if not (known := recall_worker(name)):
                raise WorkerError(f"Worker {name} holds another model. Unload that one first.")
            workers[name] = known
        kept = [workers[name] for each in neighbours.staying for name in each.workers if name in workers]

        held, freeable = collections.Counter[str](), collections.Counter[str]()
        for each in neighbours.staying:
            held.update(each.planned_bytes)
            freeable.update(each.held_bytes)
            freeable.subtract(each.planned_bytes)  # an emptied cache will be taken again
        for each in neighbours.leaving:
            freeable.update(each.held_bytes)
        return Job(
            self.header,
            self._options,
            tuple(workers[name] for name in names),
            self._draft,
            silent=tuple(taken.intersection(names)),
            learned=learned | {device.name: 0 for device in remote_devices(kept)},
            held=held,
            freeable=freeable,
        )

    def _after(self, failed: Plan, error: OutOfMemoryError, neighbours: Neighbours, learned: dict[str, int]) -> Plan:
        devices = {each.name: each for each in failed.devices}
        gpus = [each for each in failed.devices[1:] if ":" not in each.name]
        fullest = min(gpus, key=lambda each: each.budget_bytes - each.used_bytes, default=failed.devices[0])
        device = devices.get(error.device, fullest)
        learned[device.name] = int(device.used_bytes * error.share)
        try:
            plan = self.plan(neighbours, learned)
        except ModelError as nothing_fits:
            raise ModelError(f"{error}\nPlanning again with less on {device.name} failed. {nothing_fits}") from None
        except OSError as failure:  # such as no memory for a process
            raise EngineError(f"{error}\nPlanning again failed: {failure!r}.") from None
        _log.warning("%s had less memory than planned. The new plan: %s.", device.name, plan)
        return plan
