"""Has the planning child make one plan, with the workers that are there."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llmrun.cluster.client.registry import Availability
from llmrun.cluster.client.tunnel import Tunnel
from llmrun.errors import AbsentWorkerError, ModelError
from llmrun.planning.job import PlanJob, run
from llmrun.planning.search.eviction import Resident
from llmrun.types.devices import remote_devices
from llmrun.types.plans import Plan


@dataclass(frozen=True)
class Neighbours:
    """The other loaded models of a pool."""

    staying: Sequence[Resident] = ()
    leaving: Sequence[Resident] = ()  # plan as if these were gone

    @property
    def workers(self) -> set[str]:
        """The plain ones, which answer nobody but the model that they hold."""
        return {name for each in (*self.staying, *self.leaving) for name in each.workers}

    def counted_in(self, job: PlanJob, learned: Mapping[str, int]) -> PlanJob:
        kept = [worker for worker in job.workers if any(worker.name in each.workers for each in self.staying)]
        held, freeable = collections.Counter[str](), collections.Counter[str]()
        for each in self.staying:
            held.update(each.planned_bytes)
            freeable.update(each.held_bytes)
            freeable.subtract(each.planned_bytes)  # an emptied cache will be taken again
        for each in self.leaving:
            freeable.update(each.held_bytes)
        learned = {**learned, **{device.name: 0 for device in remote_devices(kept)}}
        return replace(job, silent=tuple(self.workers), learned=learned, held=held, freeable=freeable)


def make_plan(job: PlanJob, availability: Availability) -> Plan:
    try:
        with Tunnel(job.workers, "a speed test") as tunnel:
            return availability.noted_in(run(replace(job, workers=tunnel.workers)))
    except ModelError as error:
        if not (absent := availability.absent):
            raise
        raise AbsentWorkerError(f"{availability.excuses}\nWithout {' and '.join(absent)}: {error}", absent) from None
