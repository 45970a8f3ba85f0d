"""Plans a model's loads, and plans one again that ran out of memory."""

import collections
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmrun import child
from llmrun.devices import remote_devices
from llmrun.engine.protocol import Load, Ready
from llmrun.errors import ArgumentError, EngineError, ModelError, OutOfMemoryError, WorkerError
from llmrun.measure.job import Job, run
from llmrun.measure.remembered import recall_worker, remember_worker
from llmrun.options import LoadOptions
from llmrun.params import EXPERT_TENSORS
from llmrun.placement.eviction import Resident
from llmrun.plans import Plan
from llmrun.rpc import probe
from llmrun.runtime.engine import Engine
from llmrun.store.header import Header, read_header

_REPLANS = 4

_log = logging.getLogger("llmrun")


@dataclass(frozen=True)
class Neighbours:
    """The other loaded models of a pool."""

    staying: Sequence[Resident] = ()
    leaving: Sequence[Resident] = ()  # plan as if these were gone


class Loads:
    def __init__(self, path: Path, options: LoadOptions, settled: Plan | None) -> None:
        self.header = checked_header(path, options)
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
            engine = Engine(Load(self.header, plan))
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


def checked_header(path: Path, options: LoadOptions) -> Header:
    """With the adapters' tensors too, which go where their blocks go."""
    header, params = read_header(path), options.params
    blocks = header.of_architecture("block_count")
    if header.metadata.get("general.type") in ("adapter", "mmproj", "imatrix") or not header.tensor_names:
        kind = header.metadata.get("general.type", "file") if header.tensor_names else "vocabulary"
        raise ModelError(f"{header.path} is a GGUF {kind}, not a model. Give the model itself; adapters go in --lora.")
    if params.layers and (placed := sum(count for _, count in params.layers)) != blocks:
        raise ArgumentError(
            f"layers {dict(params.layers)} places {placed} blocks, but the model has {blocks}. "
            f"Make them add up to {blocks}; CPU=N keeps some on this machine's processor."
        )
    # Where the output layer is tied to the embeddings, llama.cpp matches it by their name.
    for pattern, _ in params.tensor_overrides:
        if not any(map(re.compile(pattern).search, header.tensor_names)):
            raise ArgumentError(
                f"The tensor override {pattern!r} matches none of the model's tensors. Their names look like "
                f"{', '.join(header.tensor_names[:4])}. Correct it, or leave it out."
            )
    if params.cpu_experts and not any(map(re.compile(EXPERT_TENSORS).search, header.tensor_names)):
        raise ArgumentError("This model has no experts to keep on the CPU. Leave out cpu_experts (--cpu-moe).")
    adapters = {name: size for each in options.lora for name, size in read_header(each).tensor_bytes.items()}
    return replace(header, tensor_bytes=adapters | header.tensor_bytes)
