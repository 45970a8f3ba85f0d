"""Loads a model and its drafter as the plan says, and checks the plan against what the devices really take."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llmrun.cluster.relay.model_files import ModelFiles
from llmrun.cluster.relay.relay import Relay
from llmrun.config.context_params import ContextParams, context_params_of, head_params_of
from llmrun.config.units import size
from llmrun.engine.pipeline.policy import PipelinePolicy
from llmrun.engine.pipeline.warm_up import measured_policy
from llmrun.engine.protocol import Load
from llmrun.errors import Error, OutOfMemoryError
from llmrun.native.context import Context
from llmrun.native.devices import all_devices, prepare_for
from llmrun.native.dry_run import DryModel
from llmrun.native.head_model import load_head
from llmrun.native.load_log import LoadLog
from llmrun.native.log import recording
from llmrun.native.model import NativeModel
from llmrun.native.pipelined_context import PipelinedContext
from llmrun.native.pooler import Pooler
from llmrun.rpc.probe import probe
from llmrun.store.gguf_header import Header
from llmrun.types.batch import Span
from llmrun.types.devices import CPU, Device, find
from llmrun.types.layout import Layout, resolve
from llmrun.types.plans import DevicePlan, Draft, Plan, Predicted
from llmrun.types.workers import Worker

_DRY_RUN_ERROR = 0.25  # of a compute buffer; the check after the load has the exact size
_LONG_ENOUGH_TO_TIME_S = 0.03


@dataclass(frozen=True)
class LoadedModel:
    """A model with a context that has computed its first step."""

    model: NativeModel
    context: Context
    head: "LoadedModel | None" = None


@dataclass(frozen=True)
class Loaded:
    """The result of a load."""

    target: LoadedModel
    draft: LoadedModel | None
    plan: Plan  # with the sizes that the load really took
    devices: Sequence[Device]  # all that were found, whether or not the plan uses them
    pipeline: PipelinePolicy


def load_models(load: Load, on_report: Callable[[object], None], on_failure: Callable[[Error], None]) -> Loaded:
    """Loads on the calling thread, which must go on to be the decode thread. The callbacks are the relay's.

    It raises OutOfMemoryError if the real sizes break a budget that the plan kept, so that the parent can plan again.
    """
    plan = load.plan
    options = plan.recipe.options
    workers: Sequence[Worker] = [*probe(options.params.rpc), *plan.recipe.paired]
    with contextlib.ExitStack() as loading:
        relay = None
        if workers:
            files = loading.enter_context(contextlib.closing(ModelFiles(load.header)))
            relay = Relay(workers, load.relay, on_failure, files, on_report)
            workers = relay.workers
        prepare_for(workers)
        with recording():
            devices = all_devices(workers)
        target = _load_target(load, devices, relay)
        draft = None
        if load.draft and plan.recipe.draft:
            draft = _load_draft(load.draft, plan.recipe.draft, devices)
        # The first step pages the weights in and compiles kernels, and shows whether this placement computes at all.
        _time_step(target, 1)

    pipeline = PipelinePolicy()
    if isinstance(target.context, PipelinedContext):
        is_split = sum(bool(device.blocks) for device in plan.devices) > 1
        most_tokens = target.context.params.batch_size if is_split else 1  # on one device, pieces gain nothing
        pipeline = measured_policy(target.context, most_tokens, target.model.vocabulary_size)
    elif relay:  # so that the first request has a deadline too
        _time_step(target, 1)

    sizes = _real_sizes(target, devices)
    if draft and plan.recipe.draft:
        sizes = replace(plan.recipe.draft, devices=_real_sizes(draft, devices)).added_to(sizes)
    _check_budgets(plan, sizes)
    budgets = {device.name: device.budget_bytes for device in plan.devices}
    reserved = {device.name: device.projector_bytes for device in plan.devices}
    sizes = tuple(
        replace(device, budget_bytes=budgets.get(device.name, 0), projector_bytes=reserved.get(device.name, 0))
        for device in sizes
    )
    real_plan = replace(plan, devices=sizes, predicted=plan.predicted or _rough_speed(target))
    return Loaded(target, draft, real_plan, devices, pipeline)


def _load_target(load: Load, devices: Sequence[Device], relay: Relay | None) -> LoadedModel:
    recipe = load.plan.recipe
    options = recipe.options
    layout = resolve(options.params, devices, recipe.output, load.header.is_tied, bool(options.head))
    if relay:
        _check_on_real_devices(load, layout, devices)
    model = NativeModel(
        load.header.path, options.params, layout, options.lora, pooling=load.header.pooling, head=options.head
    )
    params = context_params_of(options, load.plan.context, model, recipe.sequences)
    if model.pooling:
        return LoadedModel(model, Pooler(model, params))
    has_workers = any(device.worker for device in layout.devices)
    # In split mode "tensor", all workers compute each layer together, so there are no stages.
    step_relay = relay if has_workers and options.params.split_mode != "tensor" and load.uses_tickets else None

    def context_of(model: NativeModel, params: ContextParams, target: Context | None = None) -> Context:
        return PipelinedContext(model, params, step_relay, target) if step_relay else Context(model, params, target)

    if not options.head:
        return LoadedModel(model, context_of(model, params))
    if has_workers and not step_relay:  # only a PipelinedContext knows when a worker has forgotten its graph
        os.environ["LLAMA_GRAPH_REUSE_DISABLE"] = "1"
    head_model = load_head(model, options.head, options.params)
    context = context_of(model, params)
    head_context = context_of(head_model, head_params_of(params, options.head), context)
    return LoadedModel(model, context, LoadedModel(head_model, head_context))


def _load_draft(header: Header, draft: Draft, devices: Sequence[Device]) -> LoadedModel:
    layout = resolve(draft.options.params, devices, None, header.is_tied)
    model = NativeModel(header.path, draft.options.params, layout)
    params = context_params_of(draft.options, draft.options.context or 0, model, draft.sequences)
    loaded = LoadedModel(model, Context(model, params))
    _time_step(loaded, 1)
    return loaded


def _real_sizes(loaded: LoadedModel, devices: Sequence[Device]) -> tuple[DevicePlan, ...]:
    log = loaded.model.log + loaded.context.log
    sizes = LoadLog(log, loaded.model.layout, find(CPU, devices), loaded.context.params)
    if head := loaded.head:
        sizes.add_log(head.model.log + head.context.log, head.context.params)
    return sizes.devices()


def _check_on_real_devices(load: Load, layout: Layout, devices: Sequence[Device]) -> None:
    """Sizes the plan again before anything is allocated.

    The plan was sized on stub workers, and a real worker's GPU may pad tensors or want more scratch memory.
    """
    options = load.plan.recipe.options
    with DryModel(load.header, options.params, layout, find(CPU, devices), options.head) as dry:
        footprint = dry.footprint(context_params_of(options, load.plan.context, dry.model, load.plan.recipe.sequences))
    _check_budgets(load.plan, footprint.devices, _DRY_RUN_ERROR)


def _check_budgets(plan: Plan, sizes: Sequence[DevicePlan], compute_tolerance: float = 0) -> None:
    """Raises for a device that the plan kept within its budget, and that really needs more."""
    planned = {device.name: device for device in plan.devices}
    for real in sizes:
        needed = real.used_bytes - compute_tolerance * real.compute_bytes
        device = planned.get(real.name)
        if device and device.used_bytes <= device.budget_bytes < needed:
            raise OutOfMemoryError(
                f"{real.name} needs {size(real.used_bytes)}, and its budget is {size(device.budget_bytes)}.",
                real.name,
                device.budget_bytes / real.used_bytes,
            )


def _rough_speed(loaded: LoadedModel) -> Predicted:
    """Estimates the speed from a few short steps, for a plan that needed no timing."""
    batch_size = loaded.context.params.batch_size
    decode_s = _time_step(loaded, 1)
    tokens = min(8, batch_size)
    while (prefill_s := _time_step(loaded, tokens)) < _LONG_ENOUGH_TO_TIME_S and tokens * 4 <= batch_size:
        tokens *= 4
    return Predicted(1 / decode_s, tokens / prefill_s)


def _time_step(loaded: LoadedModel, tokens: int) -> float:
    """Returns the seconds that a step of that many tokens takes, and leaves the pool empty."""
    started = time.perf_counter()
    loaded.context.decode([_trial_span(loaded, tokens)])
    loaded.context.clear()
    return time.perf_counter() - started


def _trial_span(loaded: LoadedModel, tokens: int) -> Span:
    return Span(sequence=0, start=0, inputs=[0] * tokens, outputs=tokens if loaded.model.pooling else 1)
