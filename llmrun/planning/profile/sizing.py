"""Finds a model's sizes and work, block by block, from the graphs that llama.cpp builds in a dry load."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import EXPERT_TENSORS
from llmrun.native.dry_run import DryModel, Footprint
from llmrun.native.graph import block_of
from llmrun.planning.profile.stub_rpc_server import StubRpcServer
from llmrun.planning.search.model_sizes import Block, ComputeBuffer, Sizes
from llmrun.store.gguf_header import Header
from llmrun.types.devices import CPU, Device, find, remote_devices
from llmrun.types.layout import Layout
from llmrun.types.workers import Worker

# Memory is measured at these two contexts, and taken to be linear between and beyond them.
_SMALL_CONTEXT = 4096
_LARGE_CONTEXT = 32768
_HOST, _WORKER = 0, 1  # indexes into a footprint's devices
_Q8_0 = 8  # a ggml type
F32_BYTES = 4  # activations and logits are f32


class Survey(NamedTuple):
    sizes: Sizes
    weight_type: int  # the ggml type that most of the work is in


def survey(header: Header, options: LoadOptions, devices: Sequence[Device]) -> Survey:
    """Returns the model's sizes, from a dry load with all of its blocks and its output layer on one stub worker."""
    (worker,) = StubRpcServer(remote_devices([Worker("stub", "", memory_bytes=((1, 1),))])).devices
    with DryModel(header, options.params, Layout((worker,), (), None, ()), find(CPU, devices)) as dry:
        model = dry.model
        context_params = context_params_of(options, _SMALL_CONTEXT, model)
        small = dry.footprint(context_params)
        large = dry.footprint(context_params_of(options, _LARGE_CONTEXT, model))
    small_bytes = _bytes_on_worker(small)
    large_bytes = _bytes_on_worker(large)

    def compute_buffer(device_index: int, less_bytes: int = 0) -> ComputeBuffer:
        ubatch_size = min(context_params.ubatch_size, _SMALL_CONTEXT)
        at_small = (small.devices[device_index].compute_bytes - less_bytes) / ubatch_size
        at_large = (large.devices[device_index].compute_bytes - less_bytes) / ubatch_size
        return ComputeBuffer(*_line_through(at_small, at_large))

    def block(index: int | None, *, windowed: bool) -> Block:
        """Returns a block's figures, or for None the output layer's."""
        state_bytes, kv_bytes_per_token = _line_through(small_bytes[index, "kv"], large_bytes[index, "kv"])
        work = Block(**asdict(small.graph.work[index]))
        sequence_state_bytes = state_bytes / context_params.sequences  # read, changed and written back for each token
        return replace(
            work,
            weights_bytes=small_bytes[index, "weights"],
            expert_bytes=small_bytes[index, "experts"],
            state_bytes=state_bytes,
            kv_bytes_per_token=kv_bytes_per_token,
            read_bytes=work.read_bytes + 2 * sequence_state_bytes,
            macs=work.macs + sequence_state_bytes,
            window=model.window if windowed and model.window else work.window,
        )

    has_experts = any(kind == "experts" for _, kind in small_bytes)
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
        trained_context=model.trained_context,
        experts_used=int(header.of_architecture("expert_used_count") or 1) if has_experts else 0,
    )
    weight_type = next((kind for kind, _ in small.graph.type_bytes.most_common(1)), _Q8_0)
    return Survey(sizes, weight_type)


def _line_through(at_small: float, at_large: float) -> tuple[float, float]:
    """Returns a size's fixed part and its part for each token of the context. Neither is negative."""
    per_token = max(0, at_large - at_small) / (_LARGE_CONTEXT - _SMALL_CONTEXT)
    return max(0, at_small - per_token * _SMALL_CONTEXT), per_token


def _bytes_on_worker(footprint: Footprint) -> dict[tuple[int | None, str], int]:
    """Returns the bytes by block and by kind of tensor: "experts", "weights" or "kv". A missing key gives 0."""
    totals: dict[tuple[int | None, str], int] = defaultdict(int)
    for tensor in (*footprint.graph.stored.values(), *footprint.unseen):
        if not tensor.buffer.startswith("RPC"):
            continue
        if re.search(EXPERT_TENSORS, tensor.name):
            kind = "experts"
        elif tensor.is_weight:
            kind = "weights"
        else:
            kind = "kv"
        totals[block_of(tensor.name), kind] += tensor.size_bytes
    return totals
