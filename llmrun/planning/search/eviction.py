"""Decides which of a pool's loaded models must be unloaded, so that another can load as planned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llmrun.types.plans import Plan, bytes_without_projector


@dataclass(frozen=True, eq=False)
class Resident:
    """A snapshot of one loaded model. It is compared and hashed by identity."""

    planned_bytes: Mapping[str, int]  # by device
    held_bytes: Mapping[str, int]  # less than planned while its device cache is empty
    workers: tuple[str, ...]  # the plain ones, each of which serves one model at a time
    is_busy: bool
    last_used: float


def resident(plan: Plan, is_emptied: bool, is_busy: bool, last_used: float) -> Resident:
    """Returns the snapshot of a model that was loaded by this plan."""
    planned_bytes = {each.name: bytes_without_projector(each) for each in plan.devices}
    held_bytes = {each.name: each.weights_bytes for each in plan.devices} if is_emptied else planned_bytes
    return Resident(planned_bytes, held_bytes, plan.recipe.options.params.rpc, is_busy, last_used)


def victims(plan: Plan, residents: Sequence[Resident]) -> list[Resident]:
    """Returns the models to unload, idle and least recently used first.

    The plan's budgets must be as if all residents were gone. Each then stays if it fits in what is left: busy ones are
    considered first, and then the most recently used.
    """
    left_bytes = {each.name: each.budget_bytes - bytes_without_projector(each) for each in plan.devices}
    needed_workers = set(plan.recipe.options.params.rpc)
    leaving = []
    for each in sorted(residents, key=lambda each: (each.is_busy, each.last_used), reverse=True):
        left_if_kept = {name: left - each.planned_bytes.get(name, 0) for name, left in left_bytes.items()}
        overdraws = any(left < 0 for name, left in left_if_kept.items() if name in each.planned_bytes)
        if overdraws or needed_workers.intersection(each.workers):
            leaving.append(each)
        else:
            left_bytes = left_if_kept
    return leaving[::-1]
