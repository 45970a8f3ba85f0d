"""Runs as the child process of `job.run`."""

import threading
import time
from collections.abc import Callable

from llmrun.errors import WorkerError
from llmrun.planning.job import PlanJob
from llmrun.system.child_process import answer
from llmrun.toolchain import aligned_new
from llmrun.types.devices import Device
from llmrun.types.plans import Plan

_STEP_DEADLINE_S = 30  # for one short step on a worker; llama.cpp itself would wait for ever


class _Watchdog:
    """Reports a worker that stops answering, from a thread of its own, since the main one is then stuck in C."""

    def __init__(self, report: Callable[[WorkerError], None]) -> None:
        self._report = report
        self._wait: tuple[Device | None, float] = (None, 0)  # one field, so that the thread sees a consistent pair
        threading.Thread(target=self._watch, daemon=True).start()

    def on_wait(self, device: Device | None) -> None:
        """Starts the deadline anew for this device, or stops it for None."""
        self._wait = (device, time.monotonic())

    def _watch(self) -> None:
        while True:
            device, since = self._wait
            if device and device.worker and time.monotonic() - since > _STEP_DEADLINE_S:
                break
            time.sleep(1)
        self._report(WorkerError(f"Worker {device.name} stopped answering while it was being timed. Restart it."))


def plan(job: PlanJob, report: Callable[[str | WorkerError], None]) -> Plan:
    aligned_new.preload()  # before llama.cpp is loaded, so that the CPU is timed as the engine will run it
    from llmrun.planning.planner import Planner

    return Planner(job, _Watchdog(report).on_wait, report).plan()


if __name__ == "__main__":
    answer(plan)
