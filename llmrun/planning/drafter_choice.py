"""Plans a model with its drafter and without, and keeps a drafter that llmrun has found only where it pays."""

import re
from collections.abc import Callable
from dataclasses import replace

from llmrun.config.heads import Head
from llmrun.config.units import size
from llmrun.errors import ModelError
from llmrun.planning.job import PlanJob
from llmrun.planning.planner import Planner
from llmrun.planning.search import drafter_value
from llmrun.planning.search.budgets import over_budget
from llmrun.types.plans import Plan

# For a recurrent model, the numbers of snapshots to try. Each takes as much memory as every sequence's state.
_SNAPSHOTS = (7, 3)
_MOST_SNAPSHOTS = 15
_RECURRENT_TENSORS = re.compile(r"\.ssm_|\.shortconv\.")

Report = Callable[[str], None]


def plan_with_drafter(job: PlanJob, report: Report) -> Plan:
    """Returns the job's plan. A note gives the reason if its drafter is left out."""
    if job.is_final or not (job.head or job.draft):
        return _plan(job, report, job.options.snapshots if job.is_final and (job.head or job.draft) else 0)
    if job.options.named_draft:
        return _with_named_drafter(job, report)
    plain = _plan(job.without_drafter(), report, 0)
    job = replace(job, afresh=False)
    result = _with_head(job, plain, report) if job.head else _with_draft_model(job, plain, report)
    if isinstance(result, Plan):
        return result
    if job.draft and not job.predict:  # a model that happens to be on disk is worth no word at each load
        return plain
    return replace(plain, notes=(*plain.notes, f"{job.drafter_name} is left out, since it would {result}."))


def _with_named_drafter(job: PlanJob, report: Report) -> Plan:
    """The drafter stays whatever it costs. Snapshots are added if they cost no more."""
    plan = _plan(job, report, 0)
    if not any(_snapshots_to_try(job)):
        return plan
    result = _with_most_snapshots(replace(job, afresh=False), plan, report)
    return result if isinstance(result, Plan) else plan


def _with_head(job: PlanJob, plain: Plan, report: Report) -> Plan | str:
    """Returns the plan, or what the head would cost."""
    if job.options.params.split_mode in ("row", "tensor"):
        return f"be split too in split mode {job.options.params.split_mode!r}, which llmrun doesn't do"
    return _with_most_snapshots(job, plain, report)


def _with_most_snapshots(job: PlanJob, plain: Plan, report: Report) -> Plan | str:
    """Returns a plan with many snapshots if they cost nothing, or else with a few if that pays, or else the cost."""
    *ample, fewest = _snapshots_to_try(job)
    for snapshots in ample:
        tried = _try_plan(job, report, snapshots, plain)
        if isinstance(tried, Plan) and not drafter_value.any_cost(tried, plain):
            return tried
    tried = _try_plan(job, report, fewest, plain)
    return tried if isinstance(tried, str) else drafter_value.cost_above_a_heads_gain(tried, plain) or tried


def _with_draft_model(job: PlanJob, plain: Plan, report: Report) -> Plan | str:
    """Returns the plan, or why the draft model is not worth it. It may take only memory that is spare."""
    assert job.draft
    tried = _try_plan(replace(job, predict=True), report, _snapshots_to_try(job)[-1], plain)
    if isinstance(tried, str):
        return tried
    if cost := drafter_value.any_cost(tried, plain):
        return cost
    assert tried.recipe.draft
    alone = PlanJob(job.draft, tried.recipe.draft.options, workers=(), draft=None, is_final=True, predict=True)
    draft_speed = Planner(alone, report).plan().predicted
    if not (tried.predicted and draft_speed and drafter_value.draft_model_pays(tried.predicted, draft_speed)):
        return "take about as long to draft as its drafts would save"
    taken_bytes = sum(device.used_bytes for device in tried.recipe.draft.devices)
    note = f"{job.drafter_name} drafts for this model, in {size(taken_bytes)} of spare memory. -md none turns that off."
    return replace(tried, notes=(*tried.notes, note))


def _snapshots_to_try(job: PlanJob) -> tuple[int, ...]:
    if not any(map(_RECURRENT_TENSORS.search, job.header.tensor_names)):
        return (0,)
    fixed = job.options.draft_tokens
    return (min(fixed, _MOST_SNAPSHOTS),) if fixed else _SNAPSHOTS


def _try_plan(job: PlanJob, report: Report, snapshots: int, rival: Plan) -> Plan | str:
    """Returns the plan, or why there is none that keeps to the budgets as well as its rival."""
    try:
        plan = _plan(job, report, snapshots)
    except ModelError as error:
        return f"not load: {str(error).splitlines()[0].rstrip('.')}"
    if len(over := over_budget(plan.devices)) > len(over_budget(rival.devices)):
        return f"exceed the budget of {over[0].name}"
    return plan


def _plan(job: PlanJob, report: Report, snapshots: int) -> Plan:
    options = replace(job.options, head=job.head, snapshots=snapshots)
    plan = Planner(replace(job, options=options), report).plan()
    return _naming(plan, job.head) if job.head else replace(plan, drafter=job.drafter_name if job.draft else None)


def _naming(plan: Plan, head: Head) -> Plan:
    last_with_blocks = [device for device in plan.devices if device.blocks][-1]
    return replace(plan, drafter=str(head), draft_device=last_with_blocks.name)
