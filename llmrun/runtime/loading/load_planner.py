"""Plans one load of a model, and keeps the context and the sequences that its earlier loads had."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmrun.cluster.client.registry import Availability
from llmrun.config.cpu_settings import CpuSettings
from llmrun.errors import AbsentWorkerError, ModelError
from llmrun.planning.job import PlanJob
from llmrun.planning.search import absent_workers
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

    A context that llmrun chose shrinks only while a worker is away or has a lower limit, and never below
    `needed_tokens`. A placement by hand gives way then too. The sequences are fewer than before only if they would now
    cost some context, a GPU's weights or a worker.
    """
    limited = [name for name, limit in _limits(availability).items() if limit < history.worker_limits.get(name, 0)]
    plan_on = functools.partial(_plan_load, spec, history, neighbours, caps or {}, needed_tokens, limited)
    try:
        return plan_on(availability)
    except (AbsentWorkerError, ModelError):
        options = availability.options
        if not absent_workers.is_spoilt(options.params, limited):
            raise
    options = replace(options, params=absent_workers.left_to_planner(options.params))
    plan = plan_on(replace(availability, options=options, fell_back=True))
    return replace(plan, notes=(f"{' and '.join(limited)} now lends less than before.", *plan.notes))


def _plan_load(
    spec: ModelSpec,
    history: LoadHistory,
    neighbours: Neighbours,
    caps: Mapping[str, int],
    needed_tokens: int,
    limited: Sequence[str],
    availability: Availability,
) -> Plan:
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
        plan = make_plan(neighbours.counted_in(job, caps), availability)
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
    except (AbsentWorkerError, ModelError):
        if not (availability.absent or limited):
            raise
        plan = plan_with(None)
        if plan.context < min(needed_tokens, history.context):
            raise
    until = (
        f"{' or '.join(availability.absent)} is back" if availability.absent else f"{' or '.join(limited)} lends more"
    )
    note = f"Until {until}, the context is {plan.context}, not {history.context}."
    return replace(plan, notes=(*plan.notes, note))


def after_load(history: LoadHistory, plan: Plan, availability: Availability) -> LoadHistory:
    """Returns the history with a load that succeeded."""
    was_worker_away = bool(availability.absent)
    highest = {name: max(limit, history.worker_limits.get(name, 0)) for name, limit in _limits(availability).items()}
    history = replace(history, worker_limits={**history.worker_limits, **highest})
    if not history.sequences and not was_worker_away:
        history = replace(history, sequences=plan.recipe.sequences)
    if not history.context or plan.context > history.context:
        return replace(history, plan=plan, context=plan.context, is_context_reduced=was_worker_away)
    return replace(history, plan=plan, is_context_reduced=history.is_context_reduced and was_worker_away)


def _limits(availability: Availability) -> dict[str, int]:
    return {worker.name: worker.paired.limit_bytes for worker in availability.present if worker.paired}
