"""Makes one plan: decides what must be measured, has `profile` measure it, and has `search` decide the rest.

A placement by hand, and a model that fits a lone local device, need only dry loads. Anything else is searched:

1. Dry loads give the model's sizes, from which the context and then the sequences are chosen.
2. The devices and links are timed, and the fastest placement with those is chosen.

Each choice is dry-loaded for its exact sizes, and made again if they exceed a budget. The engine checks the plan once
more, against the real workers.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from llmrun.config.context_params import context_params_of, ubatch_of
from llmrun.config.load_options import CACHE_TYPES, LoadOptions
from llmrun.config.model_params import is_by_hand
from llmrun.config.model_settings import trained_context_of
from llmrun.config.sequences import Sequences, most_sequences
from llmrun.config.units import size
from llmrun.errors import ModelError
from llmrun.planning.job import PlanJob
from llmrun.planning.profile import draft_placement
from llmrun.planning.profile.memory_estimator import Estimate, MemoryEstimator
from llmrun.planning.profile.profiler import Profiler
from llmrun.planning.profile.trials import benchmark_of
from llmrun.planning.search import reasons, shortfall
from llmrun.planning.search.budgets import HOST_POOL, over_budget
from llmrun.planning.search.checked_choice import choose_checked
from llmrun.planning.search.context_length import USEFUL_CONTEXT
from llmrun.planning.search.llama_server_flags import llama_server_flags
from llmrun.planning.search.model_sizes import Sizes
from llmrun.planning.search.option_notes import check_moe_cache_has_a_device, notes_on_options
from llmrun.planning.search.placement import Placement, PlacementConstraints, Setup
from llmrun.planning.search.sequence_count import USUAL_SLOTS, SequenceLimits
from llmrun.planning.search.topology import Cluster
from llmrun.system.machine import default_threads
from llmrun.types.devices import CPU, Device, find
from llmrun.types.plans import DevicePlan, Plan, Quant, Recipe, Unused


class Planner:
    """Makes the plan for one job, on the main thread of the planning child. `plan` is called once."""

    def __init__(self, job: PlanJob, report: Callable[[str], None]) -> None:
        self._job = job
        self._report = report
        self._options = job.options
        self._params = job.options.params
        self._estimator = MemoryEstimator(job)
        self._devices = self._estimator.devices
        self._given = Recipe(job.options, job.output, sequences=job.sequences if job.is_final else None)
        # The devices besides this machine's CPU that the options allow.
        self._offered = [each for each in self._estimator.layout(self._given).devices if each.kind != "cpu"]
        check_moe_cache_has_a_device(job.options, self._offered)
        self._notes: list[str] = []

    def plan(self) -> Plan:
        """Returns the plan, with the draft model's part. Raises ModelError if the model doesn't fit."""
        draft = self._estimator.draft
        if not draft or not self._job.draft:
            return self._target_plan()
        try:
            plan = self._target_plan()
        except ModelError as error:
            taken = ", ".join(f"{size(each.used_bytes)} of {each.name}" for each in draft.devices)
            raise ModelError(f"{error}\nThe draft model (-md) takes {taken} besides.") from None
        reserved = draft.added_to(plan.devices)
        draft = draft_placement.with_more_sequences(
            draft, self._job.draft, self._devices, replace(plan, devices=reserved)
        )
        grown = zip(draft.added_to(plan.devices), reserved, strict=True)
        return replace(
            plan,
            devices=tuple(replace(device, budget_bytes=before.budget_bytes) for device, before in grown),
            unused=tuple(each for each in plan.unused if each.name != draft.device),
            draft_device=draft.device,
            _recipe=replace(plan.recipe, draft=draft),
        )

    def _target_plan(self) -> Plan:
        has_workers = any(device.worker for device in self._offered)
        # With workers, `layers` still leaves the ubatch and the output layer's device to choose.
        if self._job.is_final or is_by_hand(self._params) or (self._params.layers and not has_workers):
            return self._plan_by_hand()
        if not has_workers and len(self._offered) <= 1:
            return self._plan_on_lone_device() or self._plan_by_search()
        return self._plan_by_search()

    def _plan_on_lone_device(self) -> Plan | None:
        """Returns a plan with everything on the one device, which is best if a useful context fits, or else None."""
        params = replace(self._params, devices=tuple(each.name for each in self._offered))
        recipe = Recipe(replace(self._options, params=params))
        for estimate in self._estimator.estimates(recipe):
            if estimate.is_within_budgets:
                return self._plan_without_search(recipe, self._estimator.with_more_sequences(recipe, estimate))
            if estimate.context <= USEFUL_CONTEXT:
                break
        return None

    def _plan_by_hand(self) -> Plan:
        return self._plan_without_search(self._given, self._estimate_by_hand())

    def _estimate_by_hand(self) -> Estimate:
        """Returns the user's placement at the longest context within the budgets, or else at one that might load."""
        tried = []
        for estimate in self._estimator.estimates(self._given):
            if estimate.is_within_budgets:
                return self._estimator.with_more_sequences(self._given, estimate)
            tried.append(estimate)
        shortest = tried[-1]
        modest = [each for each in tried if each.context <= USEFUL_CONTEXT]  # a long context isn't worth the risk
        for estimate in modest or [shortest]:
            if self._estimator.might_load(estimate.devices):
                over = ", ".join(each.name for each in over_budget(estimate.devices))
                self._notes.append(f"This placement exceeds the budget of {over}, so it may fail or be slow.")
                return estimate
        shorter = self._estimator.estimates(self._given, shorter_too=True)
        fitting_context = next((each.context for each in shorter if each.is_within_budgets), None)
        over_devices = over_budget(shortest.devices)

        def fits_with_slots(parallel: int) -> bool:
            options = replace(self._options, context=shortest.context, parallel=parallel)
            (estimate,) = self._estimator.estimates(replace(self._given, options=options, sequences=None))
            return estimate.is_within_budgets

        given_slots = shortest.sequences.parallel if self._job.is_final else self._options.parallel
        slots_remedy = shortfall.fewer_slots(given_slots, fits_with_slots)
        raise ModelError(
            shortfall.explain_by_hand(over_devices, shortest.context, fitting_context, slots_remedy, self._q8_share)
        )

    def _plan_without_search(self, recipe: Recipe, estimate: Estimate) -> Plan:
        """Returns the plan of a placement that is already decided. Devices are timed only if a prediction is wanted."""
        paired = tuple(each for each in self._job.workers if each.paired)
        options = replace(recipe.options, context=estimate.context)
        recipe = replace(recipe, options=options, paired=paired, sequences=estimate.sequences)
        plan = self._plan_of(recipe, estimate.devices, lambda _: "gets no layer from this placement")
        if not self._job.predict:
            return plan
        if self._params.tensor_overrides or self._params.split_mode in ("row", "tensor"):
            return replace(plan, notes=(*plan.notes, "Speed isn't predicted with -ot, -sm row or -sm tensor."))
        cluster = self._timed(self._cluster(find(each.name, self._devices) for each in plan.devices[1:]))
        predicted = reasons.predict(self._sizes, cluster, _placement_of(plan, cluster))
        return replace(plan, predicted=predicted, notes=tuple(self._notes), quants=self._quants(cluster))

    def _plan_by_search(self) -> Plan:
        sizes = self._sizes
        constraints = self._constraints
        needs_timing = bool(self._offered) or self._job.predict

        @functools.cache
        def dry_load(placement: Placement) -> tuple[DevicePlan, ...]:
            (estimate,) = self._estimator.estimates(self._recipe_for(placement))
            return estimate.devices

        def timed(cluster: Cluster) -> Cluster:
            return self._timed(cluster) if needs_timing else cluster

        placement, cluster = choose_checked(sizes, self._cluster(self._offered), constraints, dry_load, timed)
        if placement:
            why_unused = functools.partial(self._why_unused, cluster, placement)
            plan = self._plan_of(self._recipe_for(placement), dry_load(placement), why_unused)
            predicted = reasons.predict(sizes, cluster, placement) if needs_timing else None
            return replace(plan, predicted=predicted, quants=self._quants(cluster))
        if constraints.stages:  # a placement by hand may exceed the budgets, and has a refusal of its own
            return self._plan_by_hand()
        message = shortfall.explain(sizes, cluster, constraints, self._q8_share)
        raise ModelError(message + shortfall.list_quants(self._quants(cluster)))

    def _plan_of(self, recipe: Recipe, devices: tuple[DevicePlan, ...], why_unused: Callable[[str], str]) -> Plan:
        """Returns a plan without a prediction. `why_unused` gives the reason for an offered device that is left out."""
        recipe = _with_a_core_for_the_relay(recipe, devices)
        options = recipe.options
        used = {each.name for each in devices}
        unused = tuple(
            Unused(each.name, why_unused(each.name) if each in self._offered else self._why_not_offered(each))
            for each in self._devices
            if each.name not in used
        )
        sequences = recipe.sequences or most_sequences(options)
        self._add_notes_on(options, sequences)
        self._notes += notes_on_options(options, self._job.header, devices)
        with_slots = replace(options, parallel=sequences.parallel)
        return Plan(
            context=options.context or 0,
            devices=devices,
            unused=unused,
            predicted=None,
            ubatch_size=ubatch_of(options),
            cpu_experts=_blocks_with_cpu_experts(options.params.cpu_experts, sum(each.blocks for each in devices)),
            notes=tuple(self._notes),
            llama_server_flags=llama_server_flags(with_slots, self._estimator.layout(recipe), self._devices),
            parallel=sequences.parallel,
            spare_sequences=sequences.spare,
            _recipe=recipe,
        )

    def _add_notes_on(self, chosen: LoadOptions, sequences: Sequences) -> None:
        header = self._job.header
        context = chosen.context or 0
        trained_context = trained_context_of(self._options, header) or context
        if self._options.context is None and context < min(USEFUL_CONTEXT, trained_context):
            self._notes.append(f"Memory allows a context of only {context} tokens. {shortfall.Q8_KV} would stretch it.")
        if self._options.parallel is None and sequences.parallel < USUAL_SLOTS:
            requests = "one request runs" if sequences.parallel == 1 else f"{sequences.parallel} requests run"
            self._notes.append(f"Memory is short, so only {requests} at a time. -np {USUAL_SLOTS} puts slots first.")
        ubatch_size = ubatch_of(chosen)
        if header.of_architecture("attention.sliding_window") and (chosen.batch_size or 0) > ubatch_size:
            self._notes.append(f"On a model with a sliding window, a step is one ubatch, so -b is {ubatch_size}.")

    def _why_unused(self, cluster: Cluster, placement: Placement, name: str) -> str:
        return reasons.why_unused(self._sizes, cluster, placement, cluster.node(name))

    def _why_not_offered(self, device: Device) -> str:
        if self._params.devices is None and not self._params.layers and not device.default:
            return "is used only if it is named with -dev"
        return "is not among the devices asked for"

    def _recipe_for(self, placement: Placement) -> Recipe:
        """Returns options that load this placement. They name no other worker, so that those stay free."""
        setup = placement.setup
        used = {CPU, placement.output, *placement.spans()}
        workers = {device.worker.name for device in self._devices if device.worker and device.name in used}
        if self._estimator.draft:
            used.add(self._estimator.draft.device)
        params = replace(
            self._params,
            rpc=tuple(name for name in self._params.rpc if name in workers),
            devices=None,
            layers=placement.stages,
            cpu_experts=setup.cpu_experts,
        )
        memory = tuple((name, cap) for name, cap in self._estimator.caps.items() if name in used)
        options = replace(
            self._options, params=params, context=setup.context, ubatch_size=setup.ubatch_size, memory=memory
        )
        paired = tuple(each for each in self._job.workers if each.paired and each.name in workers)
        output = None if setup.pipelined else placement.output  # naming it turns the pipeline off
        return Recipe(options, output, paired=paired, sequences=setup.sequences)

    def _cluster(self, devices: Iterable[Device]) -> Cluster:
        """Returns the host and these devices, not yet timed."""
        others = tuple(self._estimator.nodes[each.name] for each in devices)
        named = self._params.devices
        host_takes_blocks = not named or any(find(name, self._devices).kind == "cpu" for name in named)
        # A local GPU does the host's share of a prompt itself, and a worker on this machine needs cores of its own.
        has_local_gpu = any(not node.remote for node in others)
        uses_every_core = (self._options.threads or default_threads()) >= default_threads()
        shares_cores = uses_every_core and any(node.memory_pool == HOST_POOL for node in others)
        host_overlaps = not (has_local_gpu or shares_cores)
        return Cluster(self._estimator.nodes[CPU], others, host_takes_blocks, host_overlaps)

    def _timed(self, cluster: Cluster) -> Cluster:
        benchmark = benchmark_of(self._estimator.survey, context_params_of(self._options, context=1))
        profiler = Profiler(self._devices, self._job.silent, benchmark, self._job.afresh, self._report)
        cluster, guessed = profiler.timed(cluster)
        if guessed:
            names = ", ".join(guessed)
            self._notes.append(f"The speed of {names} is a guess: too little memory, or busy, to be timed.")
        return cluster

    def _quants(self, cluster: Cluster) -> tuple[Quant, ...]:
        quant_bytes = self._job.quant_bytes
        if len(quant_bytes) > 1 and cluster.others:
            self._report(f"Trying the repository's {len(quant_bytes)} quants.")
        return tuple(
            reasons.estimate_quant(name, file_bytes, self._sizes, cluster, self._constraints)
            for name, file_bytes in quant_bytes.items()
        )

    @property
    def _sizes(self) -> Sizes:
        return self._estimator.survey.sizes

    @functools.cached_property
    def _constraints(self) -> PlacementConstraints:
        options = self._options
        cpu_experts = None
        if self._params.cpu_experts is not False:
            cpu_experts = _blocks_with_cpu_experts(self._params.cpu_experts, len(self._sizes.blocks))
        return PlacementConstraints(
            context=self._sizes.trained_context if options.context == 0 else options.context,
            ubatch_size=options.ubatch_size,
            batch_size=options.batch_size,
            cpu_experts=cpu_experts,
            stages=tuple((find(name, self._devices).name, count) for name, count in self._params.layers if count),
            sequence_limits=SequenceLimits.of(options, self._job.sequences),
        )

    @property
    def _q8_share(self) -> float:
        """The size of a q8_0 KV cache over that of the one asked for, or 1 where it can't be had."""
        if self._options.flash_attention == "off":  # llama.cpp can't quantize V without it
            return 1
        asked_bits = CACHE_TYPES[self._options.cache_type_k].bits + CACHE_TYPES[self._options.cache_type_v].bits
        return 2 * CACHE_TYPES["q8_0"].bits / asked_bits


def _with_a_core_for_the_relay(recipe: Recipe, devices: tuple[DevicePlan, ...]) -> Recipe:
    """Takes a thread from a CPU whose blocks are all on workers, since idle ones spin while the relay needs a core."""
    options = recipe.options
    holders = {device.name.partition("/")[0] for device in devices if device.blocks}
    has_weights_here = options.params.cpu_experts or options.params.tensor_overrides
    if options.threads or has_weights_here or not holders <= set(recipe.workers):
        return recipe
    return replace(recipe, options=replace(options, threads=max(1, default_threads() - 1)))


def _placement_of(plan: Plan, cluster: Cluster) -> Placement:
    """Returns a plan's placement in the cost model's terms, where a worker with the output layer is a stage."""
    output = next(each.name for each in plan.devices if each.output)
    output_is_remote = cluster.node(output).remote
    stages = tuple(
        (each.name, each.blocks) for each in plan.devices if each.blocks or (each.output and output_is_remote)
    )
    gpus = [node.name for node in cluster.local_gpus]
    only_on_gpus = all(name in gpus for name, _ in stages) and not plan.cpu_experts
    pipelined = only_on_gpus and output == stages[-1][0] and plan.recipe.output is None
    setup = Setup(
        plan.context,
        plan.ubatch_size,
        None if output_is_remote else output,
        plan.cpu_experts,
        Sequences(plan.parallel, plan.parallel + plan.spare_sequences),
        pipelined,
    )
    return Placement(stages, setup)


def _blocks_with_cpu_experts(cpu_experts: bool | int, blocks: int) -> int:
    return blocks if cpu_experts is True else min(blocks, int(cpu_experts))
