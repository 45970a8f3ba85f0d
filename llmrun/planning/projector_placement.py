"""Places a model's projector: on a local GPU if that costs the text model nothing that matters, and else on the CPU.

The model is planned first, as if it had no projector. It gives up only spare sequences and slots beyond the usual four.
"""

import collections
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from llmrun.config.context_params import DEFAULT_UBATCH
from llmrun.config.projector import Projector
from llmrun.config.units import size
from llmrun.errors import ModelError
from llmrun.planning.job import PlanJob
from llmrun.planning.search import drafter_value
from llmrun.planning.search.budgets import over_budget
from llmrun.system.machine import default_threads
from llmrun.types.devices import CPU
from llmrun.types.plans import DevicePlan, Plan

MakePlan = Callable[[PlanJob], Plan]


class Room(NamedTuple):
    """A plan of the text model, and the job that it was made for."""

    job: PlanJob
    plan: Plan
    reserved_on: str | None = None  # the GPU from whose budget that job has taken the projector's bytes


def make_room(job: PlanJob, make_plan: MakePlan) -> Room:
    """Plans the text model. It plans again only if an image needs a larger ubatch, or no GPU has enough left."""
    room = Room(job, make_plan(job))
    projector = job.projector
    if not projector or job.is_final:
        return room
    room = _with_ubatch_for_an_image(room, projector, make_plan)
    gpu = _roomiest_gpu(room.plan)
    is_full = room.plan.devices[0].blocks or room.plan.cpu_experts  # so more weights would leave the GPU
    if not gpu or is_full or _has_room(gpu, projector):
        return room
    held = collections.Counter(job.held)
    held[gpu.name] += projector.size_bytes
    freeable = collections.Counter(job.freeable)
    freeable[gpu.name] -= projector.size_bytes
    tried = _try(replace(room.job, held=held, freeable=freeable), make_plan, room.plan)
    if not tried or drafter_value.any_cost(tried.plan, room.plan):
        return room
    return tried._replace(reserved_on=gpu.name)


def with_projector(room: Room) -> Plan:
    """Returns the plan with the projector on its device, and with notes on what images will lack."""
    plan = room.plan
    projector = room.job.projector
    if not projector:
        return plan
    if room.reserved_on:
        plan = _with_device(plan, room.reserved_on, lambda each: _with_budget_for(projector, each))
    gpu = _roomiest_gpu(plan)
    device = gpu if gpu and _has_room(gpu, projector) else plan.devices[0]
    needed = size(projector.size_bytes)
    notes = []
    flags = plan.llama_server_flags
    if gpu and device is not gpu:
        notes.append(f"Images are encoded on the CPU: {gpu.name} has no {needed} to spare. A smaller -c may make room.")
        flags += ("--no-mmproj-offload",) if flags else ()
    if _has_room(device, projector):
        plan = _with_device(plan, device.name, lambda each: replace(each, projector_bytes=projector.size_bytes))
    else:
        notes.append(f"The first image will take {needed} of RAM for the projector, beyond the budget of {CPU}.")
    if not (projector.is_causal or projector.is_resizable) and plan.ubatch_size < projector.most_tokens:
        notes.append(f"Images need -ub {projector.most_tokens} or more, and will be refused.")
    # The model's own threads may leave a core to the relay, which has little to do while an image is encoded.
    threads = plan.recipe.options.threads_batch or room.job.options.threads or default_threads()
    return replace(
        plan,
        projector=projector.path.name,
        projector_device=device.name,
        notes=(*plan.notes, *notes),
        llama_server_flags=flags,
        _recipe=replace(plan.recipe, projector=projector, projector_threads=threads),
    )


def _with_ubatch_for_an_image(room: Room, projector: Projector, make_plan: MakePlan) -> Room:
    """A split may have chosen a small ubatch, and an image whose tokens attend to each other must fit into one."""
    options = room.job.options
    wanted = min(projector.most_tokens, DEFAULT_UBATCH)
    if projector.is_causal or room.plan.ubatch_size >= wanted or options.ubatch_size or options.batch_size:
        return room
    tried = _try(replace(room.job, options=replace(options, ubatch_size=wanted)), make_plan, room.plan)
    return tried if tried and not drafter_value.cost_above_a_heads_gain(tried.plan, room.plan) else room


def _try(job: PlanJob, make_plan: MakePlan, rival: Plan) -> Room | None:
    """Returns the job's plan, unless it has none that keeps its rival's drafter and budgets."""
    job = replace(job, afresh=False)
    try:
        plan = make_plan(job)
    except ModelError:
        return None
    is_worse = plan.drafter != rival.drafter or len(over_budget(plan.devices)) > len(over_budget(rival.devices))
    return None if is_worse else Room(job, plan)


def _roomiest_gpu(plan: Plan) -> DevicePlan | None:
    gpus = [each for each in plan.devices[1:] if each.name.partition("/")[0] not in plan.recipe.workers]
    return max(gpus, key=lambda each: each.budget_bytes - each.used_bytes, default=None)


def _has_room(device: DevicePlan, projector: Projector) -> bool:
    return device.used_bytes + projector.size_bytes <= device.budget_bytes


def _with_budget_for(projector: Projector, device: DevicePlan) -> DevicePlan:
    return replace(device, budget_bytes=device.budget_bytes + projector.size_bytes)


def _with_device(plan: Plan, name: str, change: Callable[[DevicePlan], DevicePlan]) -> Plan:
    return replace(plan, devices=tuple(change(each) if each.name == name else each for each in plan.devices))
