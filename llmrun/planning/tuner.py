"""Sets what the user has left open of a plan's attention, repacking and threads, by timing this machine's CPU once.

Attention and repacking are chosen for a model that is on the CPU alone, and threads wherever the CPU holds weights.
"""

import os
import platform
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.units import GIB, MIB
from llmrun.errors import ModelError
from llmrun.native.devices import local_devices
from llmrun.native.library import llama
from llmrun.planning.drafter_choice import Report, plan_with_drafter
from llmrun.planning.job import PlanJob
from llmrun.planning.profile import cpu_variants
from llmrun.planning.profile.profile_cache import recall_figures, remember
from llmrun.planning.profile.sizing import survey
from llmrun.planning.profile.trials import benchmark_of
from llmrun.planning.search.budgets import over_budget
from llmrun.planning.search.placement_cost import Workload
from llmrun.planning.search.tuning import Rates, best_threads, best_tuning
from llmrun.system.machine import OthersUse
from llmrun.system.ram import free_ram_bytes
from llmrun.types.devices import CPU, find
from llmrun.types.plans import Plan

OFF_VARIABLE = "_LLMRUN_NO_TUNING"

_LEAST_WEIGHTS_BYTES = 256 * MIB  # a smaller model would take many turns to win the timing back
# Weights that are read into RAM decode about a tenth faster than mapped ones, whose pages lie apart. But the load takes
# longer, and the system can't drop them for other programs.
_MOST_READ_BYTES = 8 * GIB
_MOST_READ_SHARE = 1 / 3  # of the host's budget
_ROOM_BYTES = 512 * MIB  # that the timing takes
_MOST_BUSY_SHARE = 0.2  # of the processors that other programs may take while it is timed
_LOOK_S = 0.1
_FLOAT_TYPES = ("f16", "f32", "bf16")

_Timings = dict[str, Rates]


def tuned(job: PlanJob, plan: Plan, report: Report) -> Plan:
    """Returns the plan with the settings that are clearly faster here, unless those would exceed its budgets."""
    host = plan.devices[0]
    is_worth_it = (host.blocks or plan.cpu_experts) and host.weights_bytes >= _LEAST_WEIGHTS_BYTES
    if job.is_final or job.header.pooling or not is_worth_it or os.environ.get(OFF_VARIABLE):
        return plan
    options = _Tuner(job, plan, report).best_options()
    given = plan.recipe.options
    file_bytes = sum(job.header.tensor_bytes.values())
    is_small = file_bytes <= min(_MOST_READ_BYTES, _MOST_READ_SHARE * host.budget_bytes)
    if sys.platform == "linux" and len(plan.devices) == 1 and is_small and given.params.load_mode == "auto":
        options = replace(options, params=options.params.with_load_mode("none"))
    for candidate in (options, replace(options, flash_attention=given.flash_attention)):
        if candidate != given and (result := _with_options(job, plan, candidate, report)):
            return result
    return plan


def _with_options(job: PlanJob, plan: Plan, options: LoadOptions, report: Report) -> Plan | None:
    """Sizes the same placement with other options. Without flash attention it needs far more scratch memory."""
    recipe = plan.recipe
    job = job if plan.drafter else job.without_drafter()
    workers = tuple(worker for worker in job.workers if worker.name in recipe.workers)
    job = replace(
        job, options=options, workers=workers, is_final=True, output=recipe.output, sequences=recipe.sequences
    )
    try:
        sized = plan_with_drafter(replace(job, afresh=False, predict=False), report)
    except ModelError:
        return None
    if over_budget(sized.devices):
        return None
    return replace(sized, unused=plan.unused, predicted=plan.predicted, notes=plan.notes, quants=plan.quants)


class _Tuner:
    """Holds what the timings of one plan have in common."""

    def __init__(self, job: PlanJob, plan: Plan, report: Report) -> None:
        self._job = job
        self._plan = plan
        self._options = plan.recipe.options
        self._report = report
        self._has_reported = False
        devices = local_devices()
        self._cpu = find(CPU, devices)
        self._survey = survey(job.header, self._options, devices)
        self._params = replace(context_params_of(self._options, 1), snapshots=0, moe_cache_bytes=0)
        self._is_alone = len(plan.devices) == 1

    def best_options(self) -> LoadOptions:
        options = self._options
        usual = self._params.threads
        weights = self._weights(usual)
        if not weights:
            return options
        repacks = sorted({repack for repack, _ in weights})
        flash_attention, repack = True, repacks[-1]
        if self._is_alone:
            attention = self._attention() or {options.flash_attention != "off": Rates(0, 0)}
            by_repack = {each: weights[each, usual] for each in repacks}
            turn = Workload.typical(self._plan.context)
            flash_attention, repack = best_tuning(self._survey.sizes, turn, by_repack, attention)
        if not flash_attention:
            options = replace(options, flash_attention="off")
        if not repack:
            options = replace(options, params=options.params.with_repack(False))

        by_threads = {threads: rates for (each, threads), rates in weights.items() if each == repack}
        writing = best_threads({threads: rates.decode_s for threads, rates in by_threads.items()}, usual)
        reading = best_threads({threads: rates.prefill_s for threads, rates in by_threads.items()}, usual)
        if (writing, reading) != (usual, usual):
            options = replace(options, threads=writing, threads_batch=options.threads_batch or reading)
        return options

    def _weights(self, usual: int) -> dict[tuple[bool, int], Rates]:
        given = self._options.params.repack
        repacks = [False, True] if given is None and self._is_alone else [given is not False]
        threads = [usual] if self._options.threads else _threads_to_try(usual)
        benchmark = benchmark_of(self._survey, self._params)
        variants = {f"{repack} {count}": (repack, count) for repack in repacks for count in threads}

        def measure() -> _Timings:
            rates = cpu_variants.time_weights(benchmark.width, benchmark.weight_type, repacks, threads, self._params)
            return {name: rates[variant] for name, variant in variants.items() if variant in rates}

        key = {"weights": [benchmark.weight_type, benchmark.width], "variants": list(variants)}
        return {variants[name]: rates for name, rates in self._remembered(key, measure).items()}

    def _attention(self) -> dict[bool, Rates]:
        """Returns nothing where there is no choice, or where the header doesn't give one shape for all blocks."""
        options = self._options
        header = self._job.header
        heads = header.of_architecture("attention.head_count")
        kv_heads = header.of_architecture("attention.head_count_kv")
        is_open = options.flash_attention == "auto" and options.cache_type_v in _FLOAT_TYPES
        if not (is_open and heads and kv_heads) or header.of_architecture("attention.kv_lora_rank"):
            return {}
        width = header.of_architecture("embedding_length")
        shape: tuple[int, int, int] = (
            heads,
            kv_heads,
            header.of_architecture("attention.key_length") or width // heads,
        )

        def measure() -> _Timings:
            return {str(is_on): rates for is_on, rates in cpu_variants.time_attention(*shape, self._params).items()}

        key = {"attention": [*shape, options.cache_type_k, options.cache_type_v], "threads": self._params.threads}
        return {name == "True": rates for name, rates in self._remembered(key, measure).items()}

    def _remembered(self, key: Mapping[str, Any], measure: Callable[[], _Timings]) -> _Timings:
        """Returns the stored timings, or new ones. On a busy machine there are none, since they would mislead."""
        key = {**key, "cpu": self._cpu.description, "from": platform.node(), "build": llama.__version__}
        figures: dict[str, float] | None = None if self._job.afresh else recall_figures(key, dict)
        if figures:
            names = {name.rpartition(" ")[0] for name in figures}
            return {name: Rates(figures[f"{name} decode"], figures[f"{name} prefill"]) for name in names}
        look = OthersUse()
        time.sleep(_LOOK_S)
        if look.share() > _MOST_BUSY_SHARE or free_ram_bytes() < _ROOM_BYTES:
            return {}
        if not self._has_reported:
            self._report("Timing the CPU's kernels. This is done once.")
            self._has_reported = True
        try:
            timings = measure()
        except (OSError, ModelError):  # there is no room for the file of zeros, or no kernel for its shape
            return {}
        if look.share() > _MOST_BUSY_SHARE:
            return {}
        figures = {f"{name} decode": rates.decode_s for name, rates in timings.items()}
        remember(key, figures | {f"{name} prefill": rates.prefill_s for name, rates in timings.items()})
        return timings


def _threads_to_try(usual: int) -> list[int]:
    """Fewer threads may fill the memory bus as well, and wait less for each other."""
    return sorted({usual, *(count for count in (usual * 3 // 4, usual // 2) if count > 1)})
