"""The projector goes on a GPU only where the text model keeps its weights there, its context and its usual slots."""

from dataclasses import replace
from pathlib import Path

import pytest

from llmrun.config.load_options import load_options
from llmrun.config.projector import Projector
from llmrun.planning.job import PlanJob
from llmrun.planning.projector_placement import make_room, with_projector
from llmrun.types.plans import DevicePlan, Plan, Recipe

PROJECTOR = Projector(Path("mmproj.gguf"), 8, 2, most_tokens=256, is_causal=True, is_resizable=False)


def planned(gpu_bytes, ram_bytes=100, projector=PROJECTOR, ubatch_size=512, **options):
    """Plans 10 blocks of 5 bytes on a GPU. A byte holds 1,024 cells, and each of up to 8 slots takes 3."""
    jobs = []

    def make_plan(job):
        jobs.append(job)
        budget = gpu_bytes + job.freeable.get("GPU", 0)
        blocks = min(10, (budget - 11) // 5)
        kv = min(32, budget - 5 * blocks - 3)
        slots = min(8, (budget - 5 * blocks - kv) // 3)
        host = DevicePlan("CPU", 10 - blocks, False, 50 - 5 * blocks, 0, 0, ram_bytes)
        gpu = DevicePlan("GPU", blocks, True, 5 * blocks, kv + 3 * slots, 0, budget)
        chosen_ubatch = job.options.ubatch_size or ubatch_size
        return Plan(1024 * kv, (host, gpu), (), None, chosen_ubatch, parallel=slots, _recipe=Recipe(job.options))

    job = PlanJob(None, load_options(None, options), (), None, projector=projector)
    return with_projector(make_room(job, make_plan)), len(jobs)


@pytest.mark.parametrize(
    ("gpu_bytes", "device", "slots", "passes"),
    [(116, "GPU", 8, 1), (106, "GPU", 4, 2), (100, "CPU", 6, 2), (86, "CPU", 1, 2), (50, "CPU", 1, 1)],
)
def test_it_takes_spare_memory_and_then_slots_beyond_four_and_nothing_else(gpu_bytes, device, slots, passes):
    plain, _ = planned(gpu_bytes, projector=None)
    plan, made = planned(gpu_bytes)
    assert (plan.projector_device, plan.parallel, made) == (device, slots, passes)
    assert (plan.context, plan.devices[1].blocks) == (plain.context, plain.devices[1].blocks)
    assert {each.name: each.projector_bytes for each in plan.devices} == {"CPU": 0, "GPU": 0, device: 10}
    assert plan.devices[1].used_bytes <= plan.devices[1].budget_bytes == gpu_bytes
    assert bool(plan.notes) == (device == "CPU")


def test_where_no_budget_holds_it_the_plan_stays_and_says_so():
    plan, _ = planned(86, ram_bytes=5)
    assert plan.devices == planned(86, ram_bytes=5, projector=None)[0].devices
    assert plan.projector_device == "CPU" and "first image will take" in plan.notes[-1]


def test_a_chosen_ubatch_grows_to_hold_a_non_causal_image_but_a_given_one_does_not():
    non_causal = replace(PROJECTOR, is_causal=False)
    assert planned(200, ubatch_size=64)[0].ubatch_size == 64
    assert planned(200, projector=non_causal, ubatch_size=64)[0].ubatch_size == 256
    assert "Images need -ub 256" in planned(200, projector=non_causal, ubatch_size=64, batch_size=64)[0].notes[-1]
