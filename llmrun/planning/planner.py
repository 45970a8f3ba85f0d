"""Decides what must be measured for a plan, measures it, and has `placement` decide the rest."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from llmrun.config.context_params import context_params_of, ubatch_of
from llmrun.config.load_options import CACHE_TYPES
from llmrun.config.model_params import is_by_hand
from llmrun.config.units import size
from llmrun.errors import ModelError
from llmrun.planning.job import PlanJob
from llmrun.planning.profile.memory_estimator import MemoryEstimator, Weighed
from llmrun.planning.profile.profiler import Profiler
from llmrun.planning.profile.timing import Alive, trial_width
from llmrun.planning.search import choice, reasons, shortfall
from llmrun.planning.search.budgets import HOST_POOL
from llmrun.planning.search.llama_server_flags import llama_server_flags
from llmrun.planning.search.placement_cost import Placement, Setup
from llmrun.planning.search.topology import Cluster
from llmrun.system.machine import default_threads
from llmrun.types.devices import CPU, Device, find
from llmrun.types.plans import DevicePlan, Plan, Quant, Recipe, Unused

_CORRECTIONS = 8


class Planner:
    def __init__(self, job: PlanJob, alive: Alive, say: Callable[[str], None]) -> None:
        self._job, self._alive, self._say = job, alive, say
        self._options, self._params = job.options, job.options.params
        self._scales = MemoryEstimator(job)
        self._found = self._scales.found
        self._given = Recipe(job.options, job.output)
        self._offered = [each for each in self._scales.layout(self._given).devices if each.kind != "cpu"]
        self._notes: list[str] = []

    def plan(self) -> Plan:
        if not (draft := self._scales.draft):
            return self._target_plan()
        try:
            plan = self._target_plan()
        except ModelError as error:
            taken = ", ".join(f"{size(each.used_bytes)} of {each.name}" for each in draft.devices)
            raise ModelError(f"{error}\nThe draft model (-md) takes {taken} besides.") from None
        return replace(
            plan,
            devices=draft.added_to(plan.devices),
            unused=tuple(each for each in plan.unused if each.name != draft.device),
            draft_device=draft.device,
            _recipe=replace(plan.recipe, draft=draft),
        )

    def _target_plan(self) -> Plan:
        remote = any(device.worker for device in self._offered)
        if self._job.settled or is_by_hand(self._params) or (self._params.layers and not remote):
            return self._as_given(self._given, *self._weigh_by_hand())
        if not remote and len(self._offered) <= 1:  # all on a lone device is best, if it fits
            alone = replace(self._params, devices=tuple(each.name for each in self._offered))
            recipe = Recipe(replace(self._options, params=alone))
            for context, devices in self._scales.weigh(recipe):
                if _within_budgets(devices):
                    return self._as_given(recipe, context, devices)
                if context <= choice.USEFUL_CONTEXT:
                    break
        return self._searched()

    def _weigh_by_hand(self) -> Weighed:
        tried: list[Weighed] = []
        for weighed in self._scales.weigh(self._given):
            if _within_budgets(weighed[1]):
                return weighed
            tried.append(weighed)
        for context, devices in [each for each in tried if each[0] <= choice.USEFUL_CONTEXT] or tried[-1:]:
            if self._scales.might_load(devices):
                over = ", ".join(each.name for each in _over(devices))
                self._notes.append(f"This placement exceeds the budget of {over}, so it may fail or be slow.")
                return context, devices
        shorter = self._scales.weigh(self._given, every_context=True)
        fitting = next((context for context, devices in shorter if _within_budgets(devices)), None)
        raise ModelError(shortfall.explain_by_hand(_over(tried[-1][1]), tried[-1][0], fitting, self._q8_share))

    def _as_given(self, recipe: Recipe, context: int, devices: tuple[DevicePlan, ...]) -> Plan:
        paired = tuple(each for each in self._job.workers if each.paired)
        recipe = replace(recipe, options=replace(recipe.options, context=context), paired=paired)
        plan = self._plan_of(recipe, devices, lambda _: "gets no layer from this placement")
        if not self._job.predict:
            return plan
        if self._params.tensor_overrides or self._params.split_mode in ("row", "tensor"):
            return replace(plan, notes=(*plan.notes, "Speed isn't predicted with -ot, -sm row or -sm tensor."))
        cluster = self._timed(self._cluster(find(each.name, self._found) for each in devices[1:]))
        output = next(each.name for each in devices if each.output)
        setup = Setup(context, plan.ubatch_size, None if cluster.node(output).remote else output, plan.cpu_experts)
        stages = tuple(
            (each.name, each.blocks) for each in devices if each.blocks or (each.output and not setup.output)
        )
        predicted = reasons.predict(self._scales.survey[0], cluster, Placement(stages, setup))
        return replace(plan, predicted=predicted, notes=tuple(self._notes), quants=self._quants(cluster))

    def _searched(self) -> Plan:
        sizes, constraints, cluster = self._scales.survey[0], self._constraints, self._cluster(self._offered)
        if choice.fits(sizes, cluster, constraints, constraints.context or choice.contexts(sizes.trained_context)[-1]):
            cluster = self._timed(cluster) if cluster.others or self._job.predict else cluster
            for _ in range(_CORRECTIONS):
                if not (placement := choice.choose(sizes, cluster, constraints)):
                    break
                recipe = self._recipe_for(placement)
                ((_, devices),) = self._scales.weigh(recipe)
                if _within_budgets(devices):
                    return self._plan_of_search(recipe, devices, cluster, placement)
                cluster = choice.corrected(sizes, cluster, placement, devices)
        if constraints.stages:
            return self._as_given(self._given, *self._weigh_by_hand())
        message = shortfall.explain(sizes, cluster, constraints, self._q8_share)
        raise ModelError(message + shortfall.list_quants(self._quants(cluster)))

    def _plan_of_search(
        self, recipe: Recipe, devices: tuple[DevicePlan, ...], cluster: Cluster, placement: Placement
    ) -> Plan:
        sizes = self._scales.survey[0]
        plan = self._plan_of(
            recipe, devices, lambda name: reasons.why_unused(sizes, cluster, placement, cluster.node(name))
        )
        predicted = reasons.predict(sizes, cluster, placement) if cluster.others or self._job.predict else None
        return replace(plan, predicted=predicted, quants=self._quants(cluster))

    def _plan_of(self, recipe: Recipe, devices: tuple[DevicePlan, ...], why: Callable[[str], str]) -> Plan:
        options, context = recipe.options, recipe.options.context or 0
        used, layout = [each.name for each in devices], self._scales.layout(recipe)
        unused = tuple(
            Unused(each.name, why(each.name) if each in self._offered else self._why_not_offered(each))
            for each in self._found
            if each.name not in used
        )
        trained_context = self._job.header.of_architecture("context_length") or context
        if self._options.context is None and context < min(choice.USEFUL_CONTEXT, trained_context):
            self._notes.append(f"Memory allows a context of only {context} tokens. {shortfall.Q8_KV} would stretch it.")
        if self._job.header.of_architecture("attention.sliding_window") and (options.batch_size or 0) > ubatch_of(
            options
        ):
            self._notes.append(
                f"On a model with a sliding window, a step is one ubatch, so -b is {ubatch_of(options)}."
            )
        cpu_experts = _blocks_with_cpu_experts(options.params.cpu_experts, sum(each.blocks for each in devices))
        flags = llama_server_flags(options, layout, self._found)
        notes = tuple(self._notes)
        return Plan(context, devices, unused, None, ubatch_of(options), cpu_experts, notes, flags, _recipe=recipe)

    def _why_not_offered(self, device: Device) -> str:
        named = self._params.devices is not None or self._params.layers or device.default
        return "is not among the devices asked for" if named else "is used only if it is named with -dev"

    def _recipe_for(self, placement: Placement) -> Recipe:
        setup, used = placement.setup, {CPU, placement.output, *dict(placement.stages)}
        workers = {device.worker.name for device in self._found if device.worker and device.name in used}
        params = replace(
            self._params,
            rpc=tuple(name for name in self._params.rpc if name in workers),
            devices=None,
            layers=placement.stages,
            cpu_experts=setup.cpu_experts,
        )
        used |= {self._scales.draft.device} if self._scales.draft else set()
        memory = tuple((name, cap) for name, cap in self._scales.caps.items() if name in used)
        options = replace(
            self._options, params=params, context=setup.context, ubatch_size=setup.ubatch_size, memory=memory
        )
        paired = tuple(each for each in self._job.workers if each.paired and each.name in workers)
        return Recipe(options, placement.output, paired=paired)

    def _cluster(self, devices: Iterable[Device]) -> Cluster:
        others, named = tuple(self._scales.nodes[each.name] for each in devices), self._params.devices
        takes_blocks = not named or any(find(name, self._found).kind == "cpu" for name in named)
        every_core = (self._options.threads or default_threads()) >= default_threads()
        # A local GPU does the host's share of a prompt itself, and a worker on this machine needs cores of its own.
        contended = any(not node.remote or (node.pool == HOST_POOL and every_core) for node in others)
        return Cluster(self._scales.nodes[CPU], others, takes_blocks, host_overlaps=not contended)

    def _timed(self, cluster: Cluster) -> Cluster:
        (sizes, weight_type), shape = self._scales.survey, context_params_of(self._options, 1)
        width = trial_width(sizes.activation_bytes // 4)
        stopwatch = Profiler(self._found, self._job.silent, shape, weight_type, width, self._alive, self._say)
        cluster, guessed = stopwatch.timed(cluster, self._job.afresh)
        self._alive(None)
        if guessed:
            self._notes.append(
                f"The speed of {', '.join(guessed)} is a guess: too little memory, or busy, to be timed."
            )
        return cluster

    def _quants(self, cluster: Cluster) -> tuple[Quant, ...]:
        sizes = self._scales.survey[0] if self._job.quant_bytes else None
        if len(self._job.quant_bytes) > 1 and cluster.others:
            self._say(f"Trying the repository's {len(self._job.quant_bytes)} quants.")
        return tuple(
            reasons.quant(*each, sizes, cluster, self._constraints) for each in self._job.quant_bytes.items() if sizes
        )

    @functools.cached_property
    def _constraints(self) -> choice.PlacementConstraints:
        options, sizes, experts = self._options, self._scales.survey[0], self._params.cpu_experts
        return choice.PlacementConstraints(
            context=sizes.trained_context if options.context == 0 else options.context,
            ubatch_size=options.ubatch_size,
            batch_size=options.batch_size,
            cpu_experts=None if experts is False else _blocks_with_cpu_experts(experts, len(sizes.blocks)),
            stages=tuple((find(name, self._found).name, count) for name, count in self._params.layers if count),
        )

    @property
    def _q8_share(self) -> float:
        now = CACHE_TYPES[self._options.cache_type_k].bits + CACHE_TYPES[self._options.cache_type_v].bits
        return 1 if self._options.flash_attention == "off" else 2 * CACHE_TYPES["q8_0"].bits / now


def _blocks_with_cpu_experts(cpu_experts: bool | int, blocks: int) -> int:
    return blocks if cpu_experts is True else min(blocks, int(cpu_experts))


def _over(devices: Iterable[DevicePlan]) -> list[DevicePlan]:
    return [each for each in devices if each.used_bytes > each.budget_bytes]


def _within_budgets(devices: Iterable[DevicePlan]) -> bool:
    return not _over(devices)
