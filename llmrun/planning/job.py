"""The parent's side of planning. It loads no native code."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from llmrun.config.load_options import LoadOptions
from llmrun.errors import EngineError, WorkerError
from llmrun.rpc.probe import probe_each
from llmrun.store.gguf_header import Header
from llmrun.toolchain import provision
from llmrun.types.plans import Plan
from llmrun.types.workers import Worker

_log = logging.getLogger("llmrun.progress")


@dataclass(frozen=True)
class PlanJob:
    header: Header
    options: LoadOptions
    workers: tuple[Worker, ...]
    draft: Header | None
    silent: tuple[str, ...] = ()  # workers that are known from memory alone
    settled: bool = False  # the options are an earlier plan's, and need only be weighed
    output: str | None = None  # that plan's
    predict: bool = False  # time the devices even where the placement needs no timing
    afresh: bool = False  # whatever is remembered
    learned: dict[str, int] = field(default_factory=dict)  # caps from loads that ran out of memory
    held: Mapping[str, int] = field(default_factory=dict)  # by a pool's other models, which counts against the caps
    freeable: Mapping[str, int] = field(default_factory=dict)  # to be counted as free on all but plain workers
    quant_bytes: dict[str, int] = field(default_factory=dict)  # files to say of whether they would fit too


def run(job: PlanJob) -> Plan:
    def follow(progress: str | WorkerError) -> None:
        if isinstance(progress, WorkerError):  # the child is stuck, and can't raise it itself
            raise progress
        _log.info("%s", progress)

    try:
        plan: Plan = provision.call("llmrun.planning.job_process", "plans the placement", job, follow)
    except EngineError as error:
        # llama.cpp aborts when it loses a worker, and doesn't say which.
        answers = probe_each([each.name for each in job.workers if not each.paired and each.name not in job.silent])
        if lost := [str(each) for each in answers if isinstance(each, WorkerError)]:
            raise WorkerError(f"A worker was lost while it was being timed. {' '.join(lost)}") from error
        raise
    return plan
