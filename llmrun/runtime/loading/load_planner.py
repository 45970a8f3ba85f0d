"""Plans one load of a model, and keeps the context and the sequences that its earlier loads had."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from llmrun.cluster.client.registry import Availability
from llmrun.config.cpu_settings import CpuSettings
from llmrun.errors import AbsentWorkerError, ModelError
from llmrun.planning.job import PlanJob
from llmrun.runtime.model_spec import LoadHistory, ModelSpec
from llmrun.runtime.planner_client import Neighbours, make_plan
from llmrun.types.plans import Plan


def plan_load(
    spec: ModelSpec,
    history: LoadHistory,
    availability: Availability,
    neighbours: Neighbours,
    caps: Mapping[str, int] | None = None,
    needed_tokens: int = 0,
) -> Plan:
    """Returns a plan on the workers that are there, with at most `caps` bytes on the devices that it names.

    A context that llmrun chose shrinks only while a worker is away, and never below `needed_tokens`. The
    sequences are fewer than before only if they would now cost some context, a GPU's weights or a worker.
    """
    given_plan = None if availability.fell_back else spec.given_plan
    most_sequences = history.sequences or spec.most_sequences

    def plan_with(context: int | None) -> Plan:
        options = replace(availability.options, context=context)
        if given_plan:
            options = CpuSettings.of(given_plan.recipe.options).applied_to(options)
        draft, head = spec.drafter
        job = PlanJob(spec.header, options, availability.present, draft, sequences=most_sequences, head=head)
        job = replace(job, projector=spec.vision.projector)
        is_wanted = history.uses_found_drafter and (not given_plan or given_plan.drafter)
        if job.has_found_drafter and not is_wanted:
            job = job.without_drafter()
        if given_plan:
            job = replace(job, is_final=True, output=given_plan.recipe.output, sequences=given_plan.recipe.sequences)
        plan = make_plan(neighbours.counted_in(job, caps or {}), availability)
        if given_plan:
            plan = replace(plan, unused=given_plan.unused, predicted=given_plan.predicted)
        return plan

    if not history.context or spec.load_options.context is not None:
        return plan_with(spec.load_options.context)
    if history.is_context_reduced:
        with contextlib.suppress(AbsentWorkerError, ModelError):
            plan = plan_with(None)
            if plan.context >= history.context:
                return plan
    try:
        return plan_with(history.context)
    except AbsentWorkerError:
        plan = plan_with(None)
        if plan.context < min(needed_tokens, history.context):
            raise
    away = " or ".join(availability.absent)
    note = f"Until {away} is back, the context is {plan.context}, not {history.context}."
    return replace(plan, notes=(*plan.notes, note))


def after_load(history: LoadHistory, plan: Plan, was_worker_away: bool) -> LoadHistory:
    """Returns the history with a load that succeeded."""
    if not history.sequences and not was_worker_away:
        history = replace(history, sequences=plan.recipe.sequences)
    if not history.context or plan.context > history.context:
        return replace(history, plan=plan, context=plan.context, is_context_reduced=was_worker_away)
    return replace(history, plan=plan, is_context_reduced=history.is_context_reduced and was_worker_away)
