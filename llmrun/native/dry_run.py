"""Loads a model without allocating, to tell what a real load would take on each device.

The sizes of the weights and the KV cache, and the work of each block, are read from the graph that llama.cpp builds.
Those of the compute buffers come from its log, or from what stub workers are asked to allocate.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

from llmrun.config.context_params import ContextParams, head_params_of
from llmrun.config.heads import Head
from llmrun.config.model_params import ModelParams
from llmrun.config.units import GIB, MIB
from llmrun.errors import ModelError
from llmrun.native.context_init import moe_cache_log, new_context
from llmrun.native.graph import Graph, StoredTensor, block_of, read_graph
from llmrun.native.head_model import load_head
from llmrun.native.library import ggml, llama
from llmrun.native.load_log import LoadLog
from llmrun.native.model import NativeModel, without_tokenizer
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

    def __init__(
        self, file: ModelFile, params: ModelParams, layout: Layout, cpu: Device, head: Head | None = None
    ) -> None:
        self._file = file
        self._layout = layout
        self._cpu = cpu
        self._by_layer = params.split_mode == "layer"
        params = replace(params, load_mode="none")
        architecture = str(file.metadata.get("general.architecture"))
        # The number of tokens can't be overridden where it gives the size of tensors that are padded past them.
        stated_size = file.metadata.get(f"{architecture}.vocab_size", file.vocabulary_size)
        if file.vocabulary_size and stated_size == file.vocabulary_size:
            params = without_tokenizer(params, architecture, file.vocabulary_size)
        self.model = NativeModel(file.path, params, layout, dry=True, pooling=file.pooling, head=head)
        self._head_model = load_head(self.model, head, params, dry=True) if head else None

    def footprint(self, params: ContextParams, asked_bytes: dict[str, int] | None = None) -> Footprint:
        """Sizes a context. `asked_bytes` is where stub workers note, by device, the buffers that they are asked for."""
        # A graph with the MoE cache doesn't show the experts that are in RAM, so the cache is sized apart.
        cache_log = moe_cache_log(self.model, params)
        context, log = new_context(self.model, replace(params, moe_cache_bytes=0))
        try:
            exact = self._reserve_on_stubs(context, params, asked_bytes) if asked_bytes is not None else {}
            streams = 1 if self.model.shares_cells else params.sequences
            graph = read_graph(context, llama.llama_n_ctx(context), streams)
            head_tensors, head_log = self._head_footprint(context, params, graph)
        finally:
            llama.llama_free(context)
        # The log has the compute buffers, and 0 for all else.
        sizes = LoadLog(self.model.log + log + cache_log, self._layout, self._cpu, params)
        in_memory = [tensor for tensor in graph.stored.values() if not _is_read_lazily(tensor, graph)]
        seen = {tensor.name for tensor in (*graph.stored.values(), *head_tensors)}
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
        # The head is counted with the last block, whose device it is on.
        last_block = len(self.model.windowed_blocks) - 1
        unseen += tuple(replace(each, name=f"blk.{last_block}.head.{each.name}") for each in head_tensors)
        for tensor in (*in_memory, *unseen):
            sizes.add(tensor.buffer, "weights" if tensor.is_weight else "kv", tensor.size_bytes, whole=True)
        sizes.set_compute(exact)
        if head := self._head_model and self._head_model.head:
            sizes.add_log(head_log, head_params_of(params, head))
        return Footprint(sizes.devices(), graph, unseen)

    def _head_footprint(self, target: int, params: ContextParams, graph: Graph) -> tuple[list[StoredTensor], str]:
        """Returns the tensors that the head uses beyond those in its model's graph, and the log of its context."""
        model = self._head_model
        if not (model and model.head):
            return [], ""
        context, log = new_context(model, head_params_of(params, model.head), target)
        try:
            stored = read_graph(context, llama.llama_n_ctx(context)).stored
        finally:
            llama.llama_free(context)
        own = [tensor for address, tensor in stored.items() if address not in graph.stored]
        if not any(tensor.is_weight for tensor in own):
            raise ModelError(f"llama.cpp can't run the {model.head} of {self.model.architecture} models.")
        if model.head.path:
            own += _unused_weights(model, model.head, own)
        return own, log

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
        if self._head_model and self._head_model.pointer != self.model.pointer:
            self._head_model.close()
        self.model.close()


def _unused_weights(model: NativeModel, head: Head, used: list[StoredTensor]) -> list[StoredTensor]:
    """Returns the weights of a head's file that its graph for drafting doesn't show, such as an encoder's."""
    embeddings = [each for each in used if each.name == "token_embd.weight"]
    others = [each for each in used if each.is_weight and each not in embeddings]
    rest_bytes = llama.llama_model_size(model.pointer) - head.embedding_bytes - sum(each.size_bytes for each in others)
    unused = [StoredTensor("rest", True, max(0, rest_bytes), others[0].buffer)]
    if not any(each.buffer.startswith(CPU) or each.buffer.endswith("_Host") for each in embeddings):
        unused.append(StoredTensor("token_embd.weight", True, head.embedding_bytes, CPU))
    return unused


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
