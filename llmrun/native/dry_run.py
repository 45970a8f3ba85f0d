"""Loads a model without allocating, to tell what a real load would take on each device.

The sizes of the weights and the KV cache, and the work of each block, are read from the graph that llama.cpp builds.
Those of the compute buffers come from its log, or from what stub workers are asked to allocate.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

from llmrun.config.context_params import ContextParams
from llmrun.config.model_params import ModelParams
from llmrun.config.units import GIB, MIB
from llmrun.native.context_init import moe_cache_log, new_context
from llmrun.native.graph import Graph, StoredTensor, block_of, read_graph
from llmrun.native.library import ggml, llama
from llmrun.native.load_log import LoadLog
from llmrun.native.model import NativeModel
from llmrun.types.devices import CPU, Device
from llmrun.types.layout import Layout
from llmrun.types.plans import DevicePlan

_LAZY_TABLE = "per_layer_token_embd.weight"
_LAZY_ABOVE_BYTES = 4 * GIB
_CACHE_SIZE = re.compile(r"^llama_kv_cache: size = +([\d.]+) MiB \( *\d+ cells, +(\d+) layers", re.MULTILINE)
_CACHE_LAYER = re.compile(r"^llama_kv_cache: layer +(\d+): dev = ", re.MULTILINE)
_LOG_ROUNDING_MIB = 0.01


class ModelFile(Protocol):
    """Says what a dry load needs of a GGUF's header. `store.gguf_header.Header` is the real one."""

    @property
    def path(self) -> Path: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...
    @property
    def tensor_bytes(self) -> Mapping[str, int]: ...
    @property
    def vocabulary_size(self) -> int: ...
    @property
    def pooling(self) -> int: ...


@dataclass(frozen=True)
class Footprint:
    """Holds what a model would take with one set of context parameters."""

    devices: tuple[DevicePlan, ...]  # the host first
    graph: Graph
    unseen: tuple[StoredTensor, ...]  # weights and caches that take memory, but are not in the graph


class DryModel:
    """Owns a model that was loaded without its weights or its tokenizer. Use it in a `with` block."""

    def __init__(self, file: ModelFile, params: ModelParams, layout: Layout, cpu: Device) -> None:
        self._file = file
        self._layout = layout
        self._cpu = cpu
        self._by_layer = params.split_mode == "layer"
        overrides = dict(params.metadata_overrides)
        # Building the tokenizer would take most of the time. Without one, llama.cpp reads the number of tokens from
        # this key, which can't be overridden where it gives the size of tensors that are padded past the vocabulary.
        size_key = f"{file.metadata.get('general.architecture')}.vocab_size"
        if file.vocabulary_size and file.metadata.get(size_key, file.vocabulary_size) == file.vocabulary_size:
            overrides |= {"tokenizer.ggml.model": "none", size_key: file.vocabulary_size}
        params = replace(params, load_mode="none", metadata_overrides=tuple(overrides.items()))
        self.model = NativeModel(file.path, params, layout, dry=True, pooling=file.pooling)

    def footprint(self, params: ContextParams, asked_bytes: dict[str, int] | None = None) -> Footprint:
        """Sizes a context. `asked_bytes` is where stub workers note, by device, the buffers that they are asked for."""
        # A graph with the MoE cache doesn't show the experts that are in RAM, so the cache is sized apart.
        cache_log = moe_cache_log(self.model, params)
        context, log = new_context(self.model, replace(params, moe_cache_bytes=0))
        try:
            exact = self._reserve_on_stubs(context, params, asked_bytes) if asked_bytes is not None else {}
            streams = 1 if self.model.shares_cells else params.sequences
            graph = read_graph(context, llama.llama_n_ctx(context), streams)
        finally:
            llama.llama_free(context)
        # The log has the compute buffers, and 0 for all else.
        sizes = LoadLog(self.model.log + log + cache_log, self._layout, self._cpu, params)
        in_memory = [tensor for tensor in graph.stored.values() if not _is_read_lazily(tensor, graph)]
        seen = {tensor.name for tensor in graph.stored.values()}
        seen.update(re.findall(r"model has unused tensor (\S+)", self.model.log))
        unseen = tuple(
            StoredTensor(name, True, size_bytes, sizes.device_name_of(block_of(name)))
            for name, size_bytes in self._file.tensor_bytes.items()
            if name not in seen
        )
        unseen += tuple(
            StoredTensor(f"unused_cache_l{block}", False, size_bytes, sizes.device_name_of(block))
            for block, size_bytes in _unused_cache_bytes(log, graph).items()
        )
        for tensor in (*in_memory, *unseen):
            sizes.add(tensor.buffer, "weights" if tensor.is_weight else "kv", tensor.size_bytes, whole=True)
        devices = (
            replace(each, compute_bytes=exact[each.name] + each.moe_cache_bytes) if each.name in exact else each
            for each in sizes.devices()
        )
        return Footprint(tuple(devices), graph, unseen)

    def _reserve_on_stubs(self, context: int, params: ContextParams, asked_bytes: dict[str, int]) -> dict[str, int]:
        """Reserves compute buffers as a real load does, and returns their exact sizes by device.

        It returns none if that would allocate on a local GPU. The logged sizes, which then stand, are from a graph that
        is cut a little differently, and are off by up to four activations.
        """
        if not self._layout.devices or not all(each.worker for each in self._layout.devices) or not self._by_layer:
            return {}
        asked_bytes.clear()
        tokens = min(llama.llama_n_ctx(context), llama.llama_n_ubatch(context))
        # Each is a graph's tokens, sequences and outputs.
        prefill = (tokens, params.sequences, min(tokens, params.outputs))
        decode = (params.sequences, params.sequences, params.sequences)
        if ggml.llama_graph_reserve(context, *prefill) and ggml.llama_graph_reserve(context, *decode):
            return dict(asked_bytes)
        return {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.model.close()


def _unused_cache_bytes(log: str, graph: Graph) -> dict[int, int]:
    """Returns, by block, the KV cache that a context's log lists beyond what its graph uses.

    That is taken to be in the last of the log's caches, which is an indexer's if the model has one.
    """
    caches = [(float(mebibytes), int(layers)) for mebibytes, layers in _CACHE_SIZE.findall(log) if int(layers)]
    used_bytes = sum(each.size_bytes for each in graph.stored.values() if not each.is_weight)
    unused_mib = sum(mebibytes for mebibytes, _ in caches) - used_bytes / MIB
    if unused_mib <= _LOG_ROUNDING_MIB * len(caches):
        return {}
    _, layers = caches[-1]
    return {int(block): round(unused_mib * MIB / layers) for block in _CACHE_LAYER.findall(log)[-layers:]}


def _is_read_lazily(tensor: StoredTensor, graph: Graph) -> bool:
    """Tells whether llama.cpp leaves a table of embeddings on the disk, and reads only the rows in use.

    That depends on the architecture and the devices too. A dry load doesn't log it, but gives such a table a buffer of
    its own, where it would otherwise share that of the token embeddings.
    """
    if tensor.name != _LAZY_TABLE or tensor.size_bytes <= _LAZY_ABOVE_BYTES or tensor.buffer != CPU:
        return False
    return [each for each in graph.stored.values() if each.buffer_address == tensor.buffer_address] == [tensor]
