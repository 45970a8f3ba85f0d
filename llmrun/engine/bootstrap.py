"""Loads a model and assembles the engine around it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from llmrun.config.context_params import context_params_of
from llmrun.config.units import size
from llmrun.engine.cache_controls import CacheControls, Gauge
from llmrun.engine.core import EngineCore
from llmrun.engine.input_processor import InputProcessor
from llmrun.engine.kv.offload import KVOffload
from llmrun.engine.kv.prefix_cache import PrefixCache
from llmrun.engine.output_buffer import Emit, OutputBuffer
from llmrun.engine.pooling.embedding import EmbeddingLoop
from llmrun.engine.pooling.inputs import PoolingInputs
from llmrun.engine.protocol import Load, Ready
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.draft_model import DraftModelProposer
from llmrun.engine.spec_decode.jump_forward import JumpForwardProposer
from llmrun.engine.spec_decode.ngram import NgramProposer
from llmrun.engine.spec_decode.policy import SpeculationPolicy
from llmrun.engine.spec_decode.proposer import Proposer
from llmrun.engine.step_deadline import OTHER_WORK_S, StepDeadline
from llmrun.errors import OutOfMemoryError
from llmrun.native.context import Context
from llmrun.native.devices import all_devices, free_bytes, prepare_for
from llmrun.native.dry_run import DryModel
from llmrun.native.load_log import LoadLog
from llmrun.native.log import recording
from llmrun.native.memory import CacheMemory
from llmrun.native.model import NativeModel
from llmrun.native.pooler import Pooler
from llmrun.rpc.probe import probe
from llmrun.system.paths import cache_folder
from llmrun.types.batch import Span
from llmrun.types.devices import CPU, Device, find
from llmrun.types.layout import Layout, resolve
from llmrun.types.plans import DevicePlan, Draft, Plan, Predicted

_DRY_ERROR = 0.25  # of a compute buffer; the check after the load has the exact size
_FIRST_STEP_S, _LEAST_BYTES_PER_S = 60, 100e6
_CPU_STEP = 512  # tokens of short texts to embed together; each attends to all, if only to be masked
_SHORT_STEP = [Span(0, 0, [0], True)]


def start(
    load: Load, emit: Emit, step_deadline: StepDeadline
) -> tuple[EngineCore | EmbeddingLoop, InputProcessor | EmbeddingLoop, Ready]:
    plan, options = load.plan, load.plan.recipe.options
    # A worker says nothing while it clears a large buffer.
    step_deadline.work(OTHER_WORK_S + max(each.used_bytes for each in plan.devices) / _LEAST_BYTES_PER_S)
    workers = [*probe(options.params.rpc), *load.paired]
    prepare_for(workers)
    with recording():
        found = all_devices(workers)
    layout = resolve(options.params, found, plan.recipe.output, load.header.is_tied)
    if workers:
        _check_on_real_devices(load, layout, found)
    model = NativeModel(load.header.path, options.params, layout, options.lora, pooling=load.header.pooling)
    shape = context_params_of(options, plan.context, model)
    context = Pooler(model, shape) if model.pooling else Context(model, shape)
    draft = _load_draft(load, found)

    # The first step pages the weights in and compiles kernels, and shows whether this placement computes at all.
    step_deadline.work(_FIRST_STEP_S + max(each.used_bytes for each in plan.devices) / _LEAST_BYTES_PER_S)
    _step_s(context, 1)
    if workers:  # so that the first request has a deadline too
        step_deadline.observe(_SHORT_STEP, _step_s(context, 1))
    budgets = {device.name: device.budget_bytes for device in plan.devices}
    real = LoadLog(model.log + context.log, layout, find(CPU, found), shape).devices()
    real = draft.placed.added_to(real) if draft else real
    _check_budgets(plan, real)
    devices = tuple(replace(each, budget_bytes=budgets.get(each.name, 0)) for each in real)
    plan = replace(plan, devices=devices, predicted=plan.predicted or _rough_speed(context, shape.batch_size))

    max_length = min(shape.context, model.trained_context or shape.context)
    memory = CacheMemory(context, {find(each.name, found): each for each in devices}, draft.context if draft else None)
    gauge = Gauge(devices, lambda name: free_bytes(find(name, found)))
    if isinstance(context, Pooler):
        step_tokens = shape.batch_size if any(each.blocks for each in devices[1:]) else min(shape.batch_size, _CPU_STEP)
        passages = PoolingInputs(model.vocabulary, load.header, max_length)
        embedding = EmbeddingLoop(context, passages, memory, gauge, step_tokens, emit, step_deadline)
        return embedding, embedding, Ready(plan, max_length)

    cache, checkpoints = PrefixCache(context, shape.sequences, shape.context), bool(model.window or model.recurrent)
    drafters: list[Proposer] = (
        [JumpForwardProposer(), NgramProposer(hopeless_too=bool(options.draft_tokens))] if options.speculates else []
    )
    drafters += [draft.drafter] if draft else []
    speculation = SpeculationPolicy(drafters, shape.outputs, options.draft_tokens, recomputes=model.recurrent)
    scheduler = Scheduler(cache, shape.parallel, shape.batch_size, checkpoints, shape.outputs, speculation.wants_hidden)
    stash = KVOffload(memory, cache, scheduler, speculation, cache_folder())
    loop = EngineCore(context, scheduler, speculation, stash, OutputBuffer(emit), step_deadline)
    controls = CacheControls(loop, scheduler, stash, gauge)
    return loop, InputProcessor(loop, controls, model.vocabulary, max_length, emit), Ready(plan, max_length)


class _LoadedDraft(NamedTuple):
    drafter: DraftModelProposer
    context: Context
    placed: Draft  # with its real sizes


def _load_draft(load: Load, found: Sequence[Device]) -> _LoadedDraft | None:
    if not (load.draft and (draft := load.plan.recipe.draft)):
        return None
    layout = resolve(draft.options.params, found, None, load.draft.is_tied)
    model = NativeModel(load.draft.path, draft.options.params, layout)
    shape = context_params_of(draft.options, draft.options.context or 0, model)
    context = Context(model, shape)
    _step_s(context, 1)
    cache = PrefixCache(context, shape.sequences, shape.context)
    vocabulary_size = min(model.vocabulary_size, load.header.vocabulary_size)
    drafter = DraftModelProposer(
        context, cache, shape.batch_size, vocabulary_size, bool(model.window or model.recurrent)
    )
    devices = LoadLog(model.log + context.log, layout, find(CPU, found), shape).devices()
    return _LoadedDraft(drafter, context, replace(draft, devices=devices))


def _check_on_real_devices(load: Load, layout: Layout, found: Sequence[Device]) -> None:
    """The plan was sized on stand-ins, and a worker's GPU may pad tensors or want more scratch memory."""
    options = load.plan.recipe.options
    with DryModel(load.header, options.params, layout, find(CPU, found)) as dry:
        _check_budgets(
            load.plan, dry.footprint(context_params_of(options, load.plan.context, dry.model)).devices, _DRY_ERROR
        )


def _check_budgets(plan: Plan, devices: Sequence[DevicePlan], tolerance: float = 0) -> None:
    planned = {device.name: device for device in plan.devices}
    for real in devices:
        needed = real.used_bytes - tolerance * real.compute_bytes
        if (device := planned.get(real.name)) and device.used_bytes <= device.budget_bytes < needed:
            raise OutOfMemoryError(
                f"{real.name} needs {size(real.used_bytes)}, and its budget is {size(device.budget_bytes)}.",
                real.name,
                device.budget_bytes / real.used_bytes,
            )


def _rough_speed(context: Context, batch_size: int) -> Predicted:
    """For a plan that needed no timing, from a few short steps."""
    decode_s, tokens = _step_s(context, 1), min(8, batch_size)
    while (prefill_s := _step_s(context, tokens)) < 0.03 and tokens * 4 <= batch_size:
        tokens *= 4
    return Predicted(1 / decode_s, tokens / prefill_s)


def _step_s(context: Context, tokens: int) -> float:
    started = time.perf_counter()
    context.decode([Span(0, 0, [0] * tokens, tokens if isinstance(context, Pooler) else 1)])
    context.clear()
    return time.perf_counter() - started
