"""Finds a model's sizes and work, block by block, from the graphs that llama.cpp builds in a dry load."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import EXPERT_TENSORS
from llmrun.config.model_settings import trained_context_of
from llmrun.config.sequences import Sequences
from llmrun.config.units import MIB
from llmrun.native.dry_run import DryModel, Footprint
from llmrun.native.graph import StoredTensor, block_of
from llmrun.planning.profile.stub_rpc_server import StubRpcServer
from llmrun.planning.search.model_sizes import Block, CacheShape, ComputeBuffer, Sizes, cache_shape
from llmrun.planning.search.sequence_count import SequenceLimits, fewest_sequences, sequences_take_memory
from llmrun.store.gguf_header import Header
from llmrun.types.devices import CPU, Device, find, remote_devices
from llmrun.types.layout import Layout
from llmrun.types.workers import Worker

# Memory is measured at these two contexts. A sliding window's pool aside, it is linear between and beyond them.
_SMALL_CONTEXT = 4096
_LARGE_CONTEXT = 32768
_HOST, _WORKER = 0, 1  # indexes into a footprint's devices
_Q8_0 = 8  # a ggml type
F32_BYTES = 4  # activations and logits are f32


class Survey(NamedTuple):
    sizes: Sizes
    weight_type: int  # the ggml type that most of the work is in


class _Probe(NamedTuple):
    """Holds what one dry context put on the stub worker."""

    shape: CacheShape
    footprint: Footprint

    @property
    def cache_bytes(self) -> dict[str, int]:
        """The sizes of the KV cache's and the states' tensors, by name."""
        sizes: dict[str, int] = defaultdict(int)
        for tensor in _on_worker(self.footprint):
            if not tensor.is_weight:
                sizes[tensor.name] += tensor.size_bytes
        return sizes


def survey(header: Header, options: LoadOptions, devices: Sequence[Device]) -> Survey:
    """Returns the model's sizes, from a dry load with all of its blocks and its output layer on one stub worker."""
    (worker,) = StubRpcServer(remote_devices([Worker("stub", "", memory_bytes=((1, 1),))])).devices
    with DryModel(header, options.params, Layout((worker,), (), None, ()), find(CPU, devices), options.head) as dry:
        model = dry.model
        fewest = fewest_sequences(SequenceLimits.of(options, None), model)

        def probe(context: int, sequences: Sequences) -> _Probe:
            params = context_params_of(options, context, model, sequences)
            shape = cache_shape(model.window, context, params.ubatch_size, sequences.total)
            return _Probe(shape, dry.footprint(params))

        probes = [probe(_SMALL_CONTEXT, fewest), probe(_LARGE_CONTEXT, fewest)]
        if sequences_take_memory(model):
            probes.append(probe(_LARGE_CONTEXT, Sequences(1, 2 if fewest.total == 1 else 1)))
    small = probes[0].footprint
    large = probes[1].footprint
    context_params = context_params_of(options, _SMALL_CONTEXT, model, fewest)
    weights_bytes = _weights_on_worker(small)
    caches = _caches(probes, model.windowed_blocks)

    def compute_buffer(device_index: int, less_bytes: int = 0) -> ComputeBuffer:
        ubatch_size = min(context_params.ubatch_size, _SMALL_CONTEXT)
        at_small = (small.devices[device_index].compute_bytes - less_bytes) / ubatch_size
        at_large = (large.devices[device_index].compute_bytes - less_bytes) / ubatch_size
        return ComputeBuffer(*_line_through(at_small, at_large))

    def block(index: int | None, *, windowed: bool) -> Block:
        """Returns a block's figures, or for None the output layer's."""
        work = Block(**asdict(small.graph.work[index]), **caches[index])
        return replace(
            work,
            weights_bytes=weights_bytes[index, "weights"],
            expert_bytes=weights_bytes[index, "experts"],
            read_bytes=work.read_bytes + 2 * work.state_bytes,  # a state is read, changed and written for each token
            macs=work.macs + work.state_bytes,
            window=model.window if windowed and model.window else work.window,
        )

    has_experts = any(kind == "experts" for _, kind in weights_bytes)
    logits_bytes = F32_BYTES * model.vocabulary_size
    # A tied output layer shows as a second copy of the embeddings.
    embedding_copies = [each.size_bytes for each in small.graph.stored.values() if each.name == "token_embd.weight"]
    sizes = Sizes(
        blocks=tuple(block(index, windowed=windowed) for index, windowed in enumerate(model.windowed_blocks)),
        output=block(None, windowed=False),
        input_bytes=small.devices[_HOST].weights_bytes,
        tied_bytes=sum(embedding_copies[1:]),
        activation_bytes=F32_BYTES * model.width,
        logits_bytes=logits_bytes,
        outputs=context_params.outputs,
        device_compute=compute_buffer(_WORKER),
        host_compute=compute_buffer(_HOST, less_bytes=logits_bytes * context_params.outputs),
        trained_context=trained_context_of(options, header),
        experts_used=int(header.of_architecture("expert_used_count") or 1) if has_experts else 0,
        architecture=model.architecture,
        window=model.window,
        recurrent=model.recurrent,
        shares_cells=model.shares_cells,
        moe_cache_bytes=options.moe_cache_mib * MIB,
    )
    weight_type = next((kind for kind, _ in small.graph.type_bytes.most_common(1)), _Q8_0)
    return Survey(sizes, weight_type)


def _line_through(at_small: float, at_large: float) -> tuple[float, float]:
    """Returns a size's fixed part and its part for each token of the context. Neither is negative."""
    per_token = max(0, at_large - at_small) / (_LARGE_CONTEXT - _SMALL_CONTEXT)
    return max(0, at_small - per_token * _SMALL_CONTEXT), per_token


def _caches(probes: Sequence[_Probe], windowed_blocks: Sequence[bool]) -> dict[int | None, dict[str, float]]:
    """Returns each block's figures for its KV cache and states, by the names of `Block`'s fields."""
    windowed = {index for index, is_windowed in enumerate(windowed_blocks) if is_windowed}
    shapes = [probe.shape for probe in probes]
    cache_bytes = [probe.cache_bytes for probe in probes]
    caches: dict[int | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name in cache_bytes[0]:
        block = block_of(name)
        for field, amount in _tensor_growth(shapes, [each[name] for each in cache_bytes], block in windowed).items():
            caches[block][field] += amount
    return caches


def _tensor_growth(shapes: Sequence[CacheShape], sizes: Sequence[int], windowed: bool) -> dict[str, float]:
    """Returns how a cache tensor grows, from its sizes at the two contexts and, if given, with other sequences."""
    if windowed and shapes[0].window_cells:
        per_cell = {size_bytes / shape.window_cells for shape, size_bytes in zip(shapes, sizes, strict=True)}
        if len(per_cell) == 1:
            return {"window_bytes_per_cell": per_cell.pop()}
    fixed_bytes, per_token = _line_through(sizes[0], sizes[1])
    sequences = shapes[0].sequences
    grows_with_sequences = len(set(sizes[1:])) > 1
    if grows_with_sequences:
        return {"state_bytes": fixed_bytes / sequences, "unshared_bytes_per_token": per_token / sequences}
    return {"state_bytes": fixed_bytes / sequences, "kv_bytes_per_token": per_token}


def _weights_on_worker(footprint: Footprint) -> dict[tuple[int | None, str], int]:
    """Returns the bytes by block and by kind of tensor: "experts" or "weights". A missing key gives 0."""
    totals: dict[tuple[int | None, str], int] = defaultdict(int)
    for tensor in _on_worker(footprint):
        if tensor.is_weight:
            kind = "experts" if re.search(EXPERT_TENSORS, tensor.name) else "weights"
            totals[block_of(tensor.name), kind] += tensor.size_bytes
    return totals


def _on_worker(footprint: Footprint) -> list[StoredTensor]:
    return [each for each in (*footprint.graph.stored.values(), *footprint.unseen) if each.buffer.startswith("RPC")]
