"""Has a child process make a plan. This is the parent's side, which loads no native code."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from llmrun.config.load_options import LoadOptions
from llmrun.config.sequences import Sequences
from llmrun.errors import EngineError, WorkerError
from llmrun.rpc.probe import probe_each
from llmrun.store.gguf_header import Header
from llmrun.toolchain import provision
from llmrun.types.plans import Plan
from llmrun.types.workers import Worker

_log = logging.getLogger("llmrun.progress")


@dataclass(frozen=True)
class PlanJob:
    """Holds all that the planning child is told. The mappings of bytes are by device name."""

    header: Header
    options: LoadOptions
    workers: tuple[Worker, ...]
    draft: Header | None
    silent: tuple[str, ...] = ()  # workers that can't be asked now, and are known from the profile cache
    is_final: bool = False  # the options are an earlier plan's, so only their memory is checked
    output: str | None = None  # that earlier plan's device for the output layer
    sequences: Sequences | None = None  # that earlier plan's, or without `is_final` the most to choose
    predict: bool = False  # time the devices even where the placement needs no timing
    afresh: bool = False  # time the devices even if their figures are cached
    learned: dict[str, int] = field(default_factory=dict)  # caps from loads that ran out of memory
    held: Mapping[str, int] = field(default_factory=dict)  # by a pool's other models; it counts against the caps
    freeable: Mapping[str, int] = field(default_factory=dict)  # to be counted as free on all but plain workers
    quant_bytes: dict[str, int] = field(default_factory=dict)  # the sizes of a repository's quants, by quant name


def run(job: PlanJob) -> Plan:
    """Returns the plan. Raises ModelError if the model doesn't fit, and WorkerError if a worker fails meanwhile."""

    def on_progress(progress: str | WorkerError) -> None:
        if isinstance(progress, WorkerError):  # the child is stuck, and can't raise it itself
            raise progress
        _log.info("%s", progress)

    try:
        plan: Plan = provision.call("llmrun.planning.job_process", "plans the placement", job, on_progress)
    except EngineError as error:
        # llama.cpp aborts when it loses a worker, and doesn't say which.
        timed = [each.name for each in job.workers if not each.paired and each.name not in job.silent]
        lost = [str(answer) for answer in probe_each(timed) if isinstance(answer, WorkerError)]
        if lost:
            raise WorkerError(f"A worker was lost while it was being timed. {' '.join(lost)}") from error
        raise
    return plan
