"""Loads a model and assembles the engine around it."""

import os

from llmrun.devices import default_threads
from llmrun.engine.cache import Cache
from llmrun.engine.intake import Intake
from llmrun.engine.loop import Loop
from llmrun.engine.outbox import Emit, Outbox
from llmrun.engine.protocol import Load, Ready
from llmrun.engine.runner import Span
from llmrun.engine.scheduler import Scheduler
from llmrun.layout import resolve
from llmrun.native.context import Context, ContextShape
from llmrun.native.devices import all_devices
from llmrun.native.log import recording
from llmrun.native.model import NativeModel
from llmrun.native.report import plan_from_log
from llmrun.options import LoadOptions
from llmrun.rpc import probe

DEFAULT_CONTEXT = 8192
DEFAULT_PARALLEL = 8
DEFAULT_UBATCH = 512


def start(load: Load, emit: Emit) -> tuple[Loop, Intake, Ready]:
    params = load.options.params
    workers = probe(params.rpc)
    if workers:
        # RPC claims that every worker can do every operation, but Vulkan, SYCL and older GPUs lack row-list attention.
        os.environ.setdefault("LLAMA_KV_ROWS_DISABLE", "1")
        # In split mode "tensor", a worker would open a second port on all interfaces, whatever it was told.
        os.environ.setdefault("GGML_RPC_NO_COMM", "1")
    with recording():
        found = all_devices(workers)
    layout = resolve(params, found)
    model = NativeModel(load.path, params, layout, load.options.lora)
    shape = _shape(load.options, model)
    context = Context(model, shape)

    # The first step pages the weights in and compiles kernels, and shows whether this placement computes at all.
    context.decode([Span(0, 0, [0], True)])
    context.rewind(0, 0)

    max_length = min(shape.context, model.trained_context or shape.context)
    loop = Loop(context, Scheduler(Cache(context, shape.sequences), shape.context, shape.batch_size), Outbox(emit))
    plan = plan_from_log(model.log + context.log, layout, found, shape.context)
    return loop, Intake(loop, model.vocabulary, max_length, emit), Ready(plan, max_length)


def _shape(options: LoadOptions, model: NativeModel) -> ContextShape:
    trained_context = model.trained_context or DEFAULT_CONTEXT
    context = min(trained_context, DEFAULT_CONTEXT) if options.context is None else options.context or trained_context
    ubatch_size = options.ubatch_size or min(DEFAULT_UBATCH, options.batch_size or DEFAULT_UBATCH)
    # By default a step is one ubatch: a larger one computes no faster, and makes streams and cancellations wait.
    # With a sliding window it must be. llama.cpp tries a step's ubatches out first, and in undoing that it doesn't
    # bring back the cells that a later one pushed out of the window, which an earlier one still needs.
    batch_size = ubatch_size if model.window else options.batch_size or ubatch_size
    return ContextShape(
        context=context,
        sequences=options.parallel or DEFAULT_PARALLEL,
        batch_size=min(batch_size, context),
        ubatch_size=ubatch_size,
        threads=options.threads or default_threads(),
        flash_attention=options.flash_attention,
        cache_type_k=options.cache_type_k,
        cache_type_v=options.cache_type_v,
    )
