"""Assembles the engine around a loaded model: the generating or the embedding loop, and what feeds it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llmrun.config.model_settings import trained_context_of
from llmrun.config.units import GIB, MIB
from llmrun.engine.controls import Controls
from llmrun.engine.core import EngineCore
from llmrun.engine.generation_inputs import GenerationInputs
from llmrun.engine.input_processor import ImageHandlers, InputProcessor
from llmrun.engine.kv.disk_cache import DEFAULT_BYTES, DiskCache
from llmrun.engine.kv.disk_identity import head_identity_of, identity_of
from llmrun.engine.kv.disk_saver import DiskSaver
from llmrun.engine.kv.host_cache import CopyCosts, HostCache
from llmrun.engine.kv.offload import KVOffload
from llmrun.engine.kv.pool import KVPool
from llmrun.engine.kv.prefix_cache import PrefixCache
from llmrun.engine.loop import EngineLoop, Work
from llmrun.engine.model_loader import Loaded, LoadedModel, load_models
from llmrun.engine.model_runner import ModelRunner
from llmrun.engine.output_buffer import Emit, OutputBuffer
from llmrun.engine.pooling.embedding import EmbeddingLoop
from llmrun.engine.pooling.inputs import PoolingInputs
from llmrun.engine.prefill_budget import PrefillBudget
from llmrun.engine.protocol import Embed, Generate, Load, Ready, Unsaved
from llmrun.engine.scheduler import Scheduler
from llmrun.engine.spec_decode.draft_model import DraftModelProposer
from llmrun.engine.spec_decode.head import HeadProposer
from llmrun.engine.spec_decode.head_cache import HeadCache
from llmrun.engine.spec_decode.head_steps import head_steps
from llmrun.engine.spec_decode.jump_forward import JumpForwardProposer
from llmrun.engine.spec_decode.ngram import NgramProposer
from llmrun.engine.spec_decode.policy import SpeculationPolicy
from llmrun.engine.spec_decode.proposer import Proposer
from llmrun.engine.vision.encoder import ImageEncoder
from llmrun.engine.vision.encoder_cache import EncoderCache
from llmrun.engine.vision.inputs import ImageInputs
from llmrun.engine.vision.projector_loader import ProjectorLoader
from llmrun.errors import Error
from llmrun.native.devices import free_bytes
from llmrun.native.memory import CacheMemory
from llmrun.store.gguf_header import Header
from llmrun.system.paths import cache_folder
from llmrun.types.devices import CPU, find

# On a CPU, short texts are embedded together only up to this many tokens, since each token attends to all of them,
# if only to be masked.
_CPU_EMBEDDING_STEP_TOKENS = 512

_MOST_HOST_CACHE_BYTES = 8 * GIB  # as llama-server's
_LEAST_HOST_CACHE_BYTES = 512 * MIB  # room for a checkpoint, out of the margin that the host's budget leaves
_NO_COSTS = CopyCosts(lambda size_bytes, ranges: 0, lambda: 0)  # for a host cache without room


class Engine(NamedTuple):
    """The parts that the process's threads run, and the message that tells the parent so."""

    loop: EngineLoop[Any]
    input_processor: InputProcessor[Any]
    ready: Ready


def start(load: Load, emit: Callable[[object], None], on_failure: Callable[[Error], None]) -> Engine:
    """Loads the model and builds its engine. The calling thread must be the one that then runs the loop.

    `emit` sends the parent a message. Another thread calls `on_failure` if a worker is lost.
    """
    loaded = load_models(load, emit, on_failure)
    model = loaded.target.model
    context_length = loaded.target.context.params.context
    max_length = min(context_length, trained_context_of(loaded.plan.recipe.options, load.header) or context_length)

    projector = _projector_loader(loaded, emit)

    def free_bytes_of(name: str) -> int:
        return free_bytes(find(name, loaded.devices))

    def engine_of(
        loop: EngineLoop[Work], prepare: Callable[[int, Generate | Embed], Work], images: ImageHandlers | None = None
    ) -> Engine:
        controls = Controls(loop, loaded.plan.devices, free_bytes_of, lambda: bool(projector and projector.is_loaded))
        input_processor = InputProcessor(loop, prepare, controls, model.vocabulary, emit, images)
        return Engine(loop, input_processor, Ready(loaded.plan, max_length))

    if model.pooling:
        pooling_inputs = PoolingInputs(model.vocabulary, load.header, max_length)
        return engine_of(_embedding_loop(loaded, emit), pooling_inputs.prepare)
    if not projector:
        inputs = GenerationInputs(model.vocabulary, max_length, emit, None)
        return engine_of(_generating_loop(loaded, load.header, emit, None), inputs.prepare)
    encoder_cache = EncoderCache()
    encoder = ImageEncoder(projector, encoder_cache, emit)
    inputs = GenerationInputs(
        model.vocabulary, max_length, emit, ImageInputs(projector, model.vocabulary, encoder_cache)
    )
    loop = _generating_loop(loaded, load.header, emit, encoder)
    return engine_of(loop, inputs.prepare, ImageHandlers(inputs.count, encoder.add_pixels))


def _projector_loader(loaded: Loaded, emit: Callable[[object], None]) -> ProjectorLoader | None:
    """A projector that the user has named is loaded at once, so that a wrong one is refused at once."""
    plan = loaded.plan
    if not (plan.recipe.projector and plan.projector_device):
        return None
    gpu = None if plan.projector_device == CPU else find(plan.projector_device, loaded.devices)
    target = loaded.target
    threads = plan.recipe.projector_threads
    loader = ProjectorLoader(target.model, plan.recipe.projector, gpu, threads, target.context.params, emit)
    if plan.recipe.options.mmproj:
        loader.get()
    return loader


def _embedding_loop(loaded: Loaded, emit: Emit) -> EmbeddingLoop:
    context = loaded.target.context
    step_tokens = context.params.batch_size
    if not any(device.blocks for device in loaded.plan.devices[1:]):  # the first is the host
        step_tokens = min(step_tokens, _CPU_EMBEDDING_STEP_TOKENS)
    memory = _cache_memory(loaded)
    return EmbeddingLoop(context, memory, context.params.sequences, step_tokens, OutputBuffer(emit))


def _generating_loop(
    loaded: Loaded, header: Header, emit: Callable[[object], None], encoder: ImageEncoder | None
) -> EngineCore:
    target = loaded.target
    params = target.context.params
    head_cache = _head_cache(target)
    runner: ModelRunner = head_cache or target.context
    proposers = _proposers(loaded, head_cache)
    speculation = SpeculationPolicy(
        proposers,
        loaded.pipeline,
        outputs=params.outputs,
        fixed=loaded.plan.recipe.options.draft_tokens,
        recomputes=target.model.recurrent,
    )
    memory = _cache_memory(loaded)
    predicted = loaded.plan.predicted
    prefill_budget = PrefillBudget(1 / predicted.prefill_tokens_per_s if predicted else 0)
    costs = CopyCosts(memory.copy_time.seconds, lambda: prefill_budget.prompt_token_s)
    disk = _disk_cache(loaded, header)
    cache = _prefix_cache(target, runner, costs, _host_cache_bytes(loaded), bool(proposers), disk)
    scheduler = Scheduler(
        cache,
        loaded.pipeline,
        parallel=params.parallel,
        budget=params.batch_size,
        checkpoints=_needs_checkpoints(target),
        outputs=params.outputs,
        attends_to_idle_cells=target.context.kind.attends_to_idle_cells,
        is_on_cpu=len(loaded.plan.devices) == 1,
    )
    offload = KVOffload(memory, cache, scheduler, speculation, cache_folder())
    saver = None
    if disk:
        saver = DiskSaver(disk, cache, runner, costs, _needs_checkpoints(target), lambda is_due: emit(Unsaved(is_due)))
    output_buffer = OutputBuffer(emit)
    return EngineCore(
        runner, scheduler, speculation, loaded.pipeline, offload, output_buffer, prefill_budget, saver, encoder
    )


def _head_cache(target: LoadedModel) -> HeadCache | None:
    if not (target.head and target.head.model.head):
        return None
    model = target.head.model
    context = target.head.context
    steps = head_steps(target.head.model.head, context, model.mask_token)
    cache = HeadCache(target.context, steps, context.params.sequences, context.params.batch_size, model.input_width)
    cache.warm_up()
    return cache


def _disk_cache(loaded: Loaded, header: Header) -> DiskCache | None:
    options = loaded.plan.recipe.options
    most_bytes = DEFAULT_BYTES if options.disk_cache is None else options.disk_cache
    if not most_bytes:
        return None
    identity = identity_of(header, options, loaded.target.context.state_format)
    return DiskCache(header.path, identity, head_identity_of(options.head), most_bytes)


def _proposers(loaded: Loaded, head_cache: HeadCache | None) -> list[Proposer]:
    """Lists the sources of draft tokens. Of two whose offers are equally good, the earlier is taken."""
    options = loaded.plan.recipe.options
    proposers: list[Proposer] = []
    # A model whose sequences share no cells would copy its whole cache before each draft.
    if options.speculates and (loaded.target.model.shares_cells or options.draft_tokens):
        proposers.append(JumpForwardProposer())
        proposers.append(NgramProposer(offers_unlikely=bool(options.draft_tokens)))
    if head_cache and options.head:
        proposers.append(HeadProposer(head_cache, options.head.most_tokens))
    if draft := loaded.draft:
        proposers.append(
            DraftModelProposer(
                draft.context,
                _prefix_cache(draft, draft.context, _NO_COSTS, host_bytes=0, drafts=True),
                budget=draft.context.params.batch_size,
                vocabulary_size=min(draft.model.vocabulary_size, loaded.target.model.vocabulary_size),
                checkpoints=_needs_checkpoints(draft),
            )
        )
    return proposers


def _prefix_cache(
    loaded: LoadedModel,
    runner: ModelRunner,
    costs: CopyCosts,
    host_bytes: int,
    drafts: bool,
    disk: DiskCache | None = None,
) -> PrefixCache:
    params = loaded.context.params
    pool = KVPool(runner, params.sequences, params.context)
    host = HostCache(pool, runner, costs, host_bytes, _needs_checkpoints(loaded), loaded.model.window, disk)
    return PrefixCache(pool, host, rollbacks=drafts and loaded.model.recurrent)


def _host_cache_bytes(loaded: Loaded) -> int:
    """Returns what the plan leaves of the host's budget, for a model that can't keep its cache on the devices."""
    if not (_needs_checkpoints(loaded.target) or loaded.target.context.kind.attends_to_idle_cells):
        return 0
    host = loaded.plan.devices[0]
    is_capped = any(name.upper() == CPU for name, _ in loaded.plan.recipe.options.memory)
    least_bytes = 0 if is_capped else _LEAST_HOST_CACHE_BYTES
    return min(_MOST_HOST_CACHE_BYTES, max(least_bytes, host.budget_bytes - host.used_bytes))


def _needs_checkpoints(loaded: LoadedModel) -> bool:
    return bool(loaded.model.window or loaded.model.recurrent)


def _cache_memory(loaded: Loaded) -> CacheMemory:
    holders = {find(device.name, loaded.devices): device for device in loaded.plan.devices}
    if (head := loaded.target.head) and head.model.head:
        return CacheMemory(loaded.target.context, holders, head.context, head.model.head.kind.keeps_cells)
    draft_context = loaded.draft.context if loaded.draft else None
    return CacheMemory(loaded.target.context, holders, draft_context)
