"""Runs as the child process that makes a plan. It reaches the workers that it times through a relay."""

from collections.abc import Callable
from dataclasses import replace

from llmrun.cluster.relay.relay import Relay
from llmrun.errors import Error
from llmrun.planning.job import PlanJob
from llmrun.system.child_process import answer
from llmrun.toolchain import aligned_new
from llmrun.types.plans import Plan
from llmrun.types.workers import RelayConfig


def plan(order: tuple[PlanJob, RelayConfig], report: Callable[[str | Error], None]) -> Plan:
    """Returns the plan. The loss of a worker is reported as progress, since the main thread is then stuck in C."""
    aligned_new.preload()  # before llama.cpp is loaded, so that the CPU is timed as the engine will run it
    from llmrun.planning.drafter_choice import plan_with_drafter
    from llmrun.planning.projector_placement import make_room, with_projector
    from llmrun.planning.tuner import tuned

    job, config = order
    relay = Relay(job.workers, config, on_failure=report)
    job = replace(job, workers=relay.workers)
    room = make_room(job, lambda job: plan_with_drafter(job, report))
    return with_projector(room._replace(plan=tuned(room.job, room.plan, report)))


if __name__ == "__main__":
    answer(plan)
