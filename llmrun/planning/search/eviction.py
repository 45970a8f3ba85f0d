"""Which loaded models must go, for another to load as planned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llmrun.types.plans import Plan


@dataclass(frozen=True, eq=False)
class Resident:
    planned_bytes: Mapping[str, int]  # by device
    held_bytes: Mapping[str, int]  # less, while its device cache is empty
    workers: tuple[str, ...]
    is_busy: bool
    last_used: float


def resident(plan: Plan, is_emptied: bool, is_busy: bool, last_used: float) -> Resident:
    planned = {each.name: each.used_bytes for each in plan.devices}
    held = {each.name: each.weights_bytes for each in plan.devices} if is_emptied else planned
    return Resident(planned, held, plan.recipe.options.params.rpc, is_busy, last_used)


def victims(plan: Plan, residents: Sequence[Resident]) -> list[Resident]:
    """The plan's budgets are as if all were gone. Each stays if it can: busy ones first, then the recently used."""
    left = {each.name: each.budget_bytes - each.used_bytes for each in plan.devices}
    leaving = []
    for each in sorted(residents, key=lambda each: (each.is_busy, each.last_used), reverse=True):
        after = {name: count - each.planned_bytes.get(name, 0) for name, count in left.items()}
        crowds = any(count < 0 for name, count in after.items() if name in each.planned_bytes)
        if crowds or set(each.workers) & set(plan.recipe.options.params.rpc):
            leaving.append(each)
        else:
            left = after
    return leaving[::-1]
