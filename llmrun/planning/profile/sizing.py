"""Sizes a model by dry loads."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import EXPERT_TENSORS
from llmrun.native.dry_run import DryModel, Footprint
from llmrun.native.graph import block_of
from llmrun.planning.profile.stub_rpc_server import StubRpcServer
from llmrun.planning.search.model_sizes import Block, Compute, Sizes
from llmrun.store.gguf_header import Header
from llmrun.types.devices import CPU, Device, find, remote_devices
from llmrun.types.layout import Layout
from llmrun.types.workers import Worker

_CONTEXTS = (4096, 32768)  # between and beyond which memory is taken to be linear
_Q8_0 = 8


def survey(header: Header, options: LoadOptions, found: Sequence[Device]) -> tuple[Sizes, int]:
    """With all of the model on one stand-in. Also gives the ggml type that most of the work is in."""
    (device,) = StubRpcServer(remote_devices([Worker("stand-in", "", ((1, 1),))])).devices
    with DryModel(header, options.params, Layout((device,), (), None, ()), find(CPU, found)) as dry:
        shapes = [context_params_of(options, context, dry.model) for context in _CONTEXTS]
        small, large = map(dry.footprint, shapes)
        model, sequences = dry.model, shapes[0].sequences

    def linear(at_small: float, at_large: float) -> tuple[float, float]:
        slope = max(0, at_large - at_small) / (_CONTEXTS[1] - _CONTEXTS[0])
        return max(0, at_small - slope * _CONTEXTS[0]), slope

    def compute(index: int, less: int = 0) -> Compute:
        ubatch_size = min(shapes[0].ubatch_size, _CONTEXTS[0])
        return Compute(*linear(*((each.devices[index].compute_bytes - less) / ubatch_size for each in (small, large))))

    def block(index: int | None, windowed: bool = False) -> Block:
        state_bytes, kv_bytes_per_token = linear(held[index, "kv"], held_large[index, "kv"])
        work = Block(**asdict(small.graph.work[index]))
        own_state_bytes = state_bytes / sequences  # read, changed and written back for each token
        return replace(
            work,
            weights_bytes=held[index, "weights"],
            expert_bytes=held[index, "experts"],
            state_bytes=state_bytes,
            kv_bytes_per_token=kv_bytes_per_token,
            read_bytes=work.read_bytes + 2 * own_state_bytes,
            macs=work.macs + own_state_bytes,
            window=model.window if windowed and model.window else work.window,
        )

    held, held_large = _held(small), _held(large)
    has_experts = any(kind == "experts" for _, kind in held)
    logits_bytes = 4 * model.vocabulary_size
    embeddings = [each.size_bytes for each in small.graph.stored.values() if each.name == "token_embd.weight"]
    sizes = Sizes(
        blocks=tuple(block(*each) for each in enumerate(model.windowed_blocks)),
        output=block(None),
        input_bytes=small.devices[0].weights_bytes,
        tied_bytes=sum(embeddings[1:]),
        activation_bytes=4 * model.width,
        logits_bytes=logits_bytes,
        outputs=shapes[0].outputs,
        device_compute=compute(1),
        host_compute=compute(0, less=logits_bytes * shapes[0].outputs),
        trained_context=model.trained_context,
        experts_used=int(header.of_architecture("expert_used_count") or 1) if has_experts else 0,
    )
    return sizes, next((kind for kind, _ in small.graph.type_bytes.most_common(1)), _Q8_0)


def _held(footprint: Footprint) -> dict[tuple[int | None, str], int]:
    """The bytes on the stand-in, by block and class of tensor."""
    held: dict[tuple[int | None, str], int] = defaultdict(int)
    for tensor in (*footprint.graph.stored.values(), *footprint.unseen):
        if tensor.buffer.startswith("RPC"):
            kind = "experts" if re.search(EXPERT_TENSORS, tensor.name) else "weights" if tensor.is_weight else "kv"
            held[block_of(tensor.name), kind] += tensor.size_bytes
    return held
