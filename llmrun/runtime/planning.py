"""`llmrun.plan`, and the planning that a load does."""

import logging
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmrun import checks
from llmrun.engine.protocol import Load
from llmrun.errors import ArgumentError, ModelError, OutOfMemoryError, SilentWorkerError, WorkerError
from llmrun.measure.job import Job, run
from llmrun.measure.remembered import recall_worker, remember_worker
from llmrun.options import LoadOptions, load_options
from llmrun.params import EXPERT_TENSORS, ModelParams
from llmrun.plans import Plan
from llmrun.rpc import DEADLINE_S, Worker, probe, probe_each
from llmrun.store.catalogue import catalogue
from llmrun.store.header import Header, read_header
from llmrun.store.preview import preview

_REPLANS = 4
_KNOWN_WORKER_DEADLINE_S = 1.0

_log = logging.getLogger("llmrun")


def plan(
    model: str | os.PathLike[str] | None = None,
    *,
    params: ModelParams | None = None,
    retime: bool = False,
    **options: Any,
) -> Plan:
    """How `load` would place a model, and how fast it would be. It downloads nothing but headers, and loads nothing.

    The options are `load`'s. With `retime`, devices are timed again although their speed is remembered.
    """
    checked = load_options(params, options)
    workers, silent = _workers_even_if_busy(checked)
    with tempfile.TemporaryDirectory(prefix="llmrun-") as folder:
        seen = preview(catalogue().default if model is None else model, Path(folder))
        job = Job(
            _checked_header(seen.path, checked),
            checked,
            workers,
            silent,
            predict=True,
            afresh=checks.flag("retime", retime),
            quant_bytes=seen.quant_bytes,
        )
        result = run(job)
    busy = (f"Worker {name} is busy or off, so this plan goes by what is known of it from before." for name in silent)
    return replace(
        result, notes=(*seen.notes, *busy, *result.notes), _recipe=replace(result.recipe, model=seen.reference)
    )


class Loads:
    """Plans a load, and plans it again after one that ran out of memory."""

    def __init__(self, path: Path, options: LoadOptions, settled: Plan | None) -> None:
        self.header = _checked_header(path, options)
        self._options, self._settled = options, settled
        self._learned: dict[str, int] = {}
        self._replans = 0

    def first(self) -> Load:
        workers = tuple(probe(self._options.params.rpc))
        for worker in workers:
            remember_worker(worker)
        job = Job(self.header, self._options, workers, learned=self._learned)
        if settled := self._settled:
            result = run(replace(job, settled=True, output=settled.recipe.output))
            result = replace(result, unused=settled.unused, predicted=settled.predicted)
        else:
            result = run(job)
        for note in result.notes:
            _log.warning("%s", note)
        return Load(self.header, result)

    def after(self, failed: Load, error: OutOfMemoryError) -> Load:
        self._replans += 1
        if self._replans > _REPLANS:
            raise error
        devices = {each.name: each for each in failed.plan.devices}
        gpus = [each for each in failed.plan.devices[1:] if ":" not in each.name]
        fullest = min(gpus, key=lambda each: each.budget_bytes - each.used_bytes, default=failed.plan.devices[0])
        device = devices.get(error.device, fullest)
        self._learned[device.name] = int(device.used_bytes * error.share)
        try:
            load = self.first()
        except ModelError as nothing_fits:
            raise ModelError(f"{error}\nPlanning again with less on {device.name} failed. {nothing_fits}") from None
        _log.warning("%s had less memory than planned. The new plan: %s.", device.name, load.plan)
        return load


def _workers_even_if_busy(options: LoadOptions) -> tuple[tuple[Worker, ...], tuple[str, ...]]:
    """All of them, and the names of those that didn't answer."""
    names = options.params.rpc
    known = {name: recall_worker(name) for name in names}
    answers = probe_each(names, _KNOWN_WORKER_DEADLINE_S if all(known.values()) else DEADLINE_S)
    workers, silent, failures = [], [], []
    for name, answer in zip(names, answers, strict=True):
        if isinstance(answer, Worker):
            remember_worker(answer)
            workers.append(answer)
        elif isinstance(answer, SilentWorkerError) and (worker := known[name] or _from_cap(name, options)):
            workers.append(worker)
            silent.append(name)
        else:
            hint = f" To plan for it anyway, give its memory: --memory {name}=SIZE."
            failures.append(f"{answer}{hint * isinstance(answer, SilentWorkerError)}")
    if failures:
        raise WorkerError("\n".join(failures))
    return tuple(workers), tuple(silent)


def _from_cap(name: str, options: LoadOptions) -> Worker | None:
    cap = dict(options.memory).get(name)
    return None if cap is None else Worker(name, name, ((2 * cap, 2 * cap),))  # so that the cap is its budget


def _checked_header(path: Path, options: LoadOptions) -> Header:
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
