"""The child process behind `measure.job.run`."""

import threading
import time
from collections.abc import Callable

from llmrun.errors import WorkerError
from llmrun.planning.job import PlanJob
from llmrun.system.child_process import answer
from llmrun.toolchain import aligned_new
from llmrun.types.devices import Device
from llmrun.types.plans import Plan

DEADLINE_S = 30  # for one short step on a worker. llama.cpp itself would wait for ever.


def plan(job: PlanJob, report: Callable[[str | WorkerError], None]) -> Plan:
    aligned_new.preload()  # so that the CPU is timed as the engine will run it
    from llmrun.planning.planner import Planner

    waiting_for: Device | None = None
    since = time.monotonic()

    def alive(device: Device | None) -> None:
        nonlocal waiting_for, since
        waiting_for, since = device, time.monotonic()

    def watch() -> None:
        while not (waiting_for and waiting_for.worker and time.monotonic() - since > DEADLINE_S):
            time.sleep(1)
        report(WorkerError(f"Worker {waiting_for.name} stopped answering while it was being timed. Restart it."))

    threading.Thread(target=watch, daemon=True).start()
    return Planner(job, alive, report).plan()


if __name__ == "__main__":
    answer(plan)
