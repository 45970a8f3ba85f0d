"""Reads the graph that llama.cpp builds for one token: which tensors it uses, where they are, and the work per block.

The graph is plain C structs and the same for every architecture, so nothing here knows of any one.
"""

import collections
import ctypes
import re
from ctypes import c_char, c_int, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field

from llmrun.config.model_params import EXPERT_TENSORS
from llmrun.errors import ModelError
from llmrun.native.library import ggml
from llmrun.native.log import recording

# A graph may rename a cache tensor as it names its own nodes, to NAME-BLOCK.
_BLOCK = re.compile(r"^blk\.(\d+)\.|(?:_l|-)(\d+)$")
_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_WEIGHTS_USAGE = 1  # GGML_BACKEND_BUFFER_USAGE_WEIGHTS


class Tensor(ctypes.Structure):
    """Mirrors the start of `ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
    )


@dataclass(frozen=True)
class StoredTensor:
    """A weight, or a part of the KV cache or recurrent state."""

    name: str
    is_weight: bool
    size_bytes: int
    buffer: str  # the name of its buffer type
    buffer_address: int = 0


@dataclass
class Work:
    """Holds what a part of the graph does for one token. A mac is one multiplication and addition."""

    nodes: int = 0  # those that compute
    views: int = 0
    read_bytes: int = 0
    macs: int = 0
    expert_read_bytes: int = 0
    expert_macs: int = 0
    attention_macs: float = 0  # per token attended to


@dataclass
class Graph:
    """The tensors that a model's graph uses, and its work by block. The key None has the work outside all blocks."""

    stored: dict[int, StoredTensor] = field(default_factory=dict)  # by address, since a tied weight has two copies
    work: dict[int | None, Work] = field(default_factory=lambda: collections.defaultdict(Work))
    type_bytes: collections.Counter[int] = field(default_factory=collections.Counter)  # read by blocks, per ggml type


def block_of(name: str) -> int | None:
    """Returns the block that a weight or a cache tensor of that name belongs to, if any."""
    match = _BLOCK.search(name)
    return int(match[1] or match[2]) if match else None


def read_graph(context: int, cells: int, streams: int = 1) -> Graph:
    """Reads the graph of a context with that many KV cells. The context must not be used to decode afterwards.

    `streams` is the number of separate caches that the context has. llama.cpp aborts unless each gets a token.
    """
    with recording() as log:
        pointer = ggml.llama_graph_reserve(context, streams, streams, streams)
    if not pointer:
        raise ModelError(f"llama.cpp can't build this model's graph: {log.reason}.")
    graph = Graph()
    block = None
    for index in range(ggml.ggml_graph_n_nodes(pointer)):
        node = Tensor.from_address(ggml.ggml_graph_node(pointer, index))
        sources = [_stored(graph, address) for address in node.src if address]
        for source in sources:
            if source and source.is_weight and block_of(source.name) is not None:
                block = block_of(source.name)  # a node without weights belongs to the last block seen
        _count(graph, block, node, sources, cells, streams)
    return graph


def _stored(graph: Graph, address: int) -> StoredTensor | None:
    """Enters the tensor, or the one that it is a view of, in the graph. It returns None for an intermediate result."""
    address = Tensor.from_address(address).view_src or address
    if address not in graph.stored and (tensor := Tensor.from_address(address)).buffer:
        graph.stored[address] = StoredTensor(
            tensor.name.decode(errors="replace"),
            ggml.ggml_backend_buffer_get_usage(tensor.buffer) == _WEIGHTS_USAGE,
            ggml.ggml_nbytes(address),
            ggml.ggml_backend_buffer_name(tensor.buffer).decode(),
            tensor.buffer,
        )
    return graph.stored.get(address)


def _count(
    graph: Graph, block: int | None, node: Tensor, sources: list[StoredTensor | None], cells: int, streams: int
) -> None:
    """Adds a node's work for one token to the graph. Attention has the streams in a dimension of their own."""
    operation = ggml.ggml_op_name(node.op).decode()
    work = graph.work[block]
    if operation in _VIEWS:
        work.views += 1
        return
    work.nodes += 1
    if operation == "FLASH_ATTN_EXT":
        queries = Tensor.from_address(node.src[0])
        work.attention_macs += queries.ne[2] * (queries.ne[0] + node.ne[0])
    elif operation in ("MUL_MAT", "MUL_MAT_ID") and (source := sources[0]):
        matrix = Tensor.from_address(node.src[0])
        macs = matrix.ne[0] * node.ne[0] * node.ne[1] * node.ne[2]
        if not source.is_weight:  # it is the KV cache, in attention without the flash kernel
            work.attention_macs += macs / cells
            return
        macs //= streams
        read_bytes = ggml.ggml_nbytes(node.src[0])
        if operation == "MUL_MAT_ID":  # only the chosen experts are read
            read_bytes = read_bytes * node.ne[1] // matrix.ne[2]
        if block_of(source.name) is None:
            work = graph.work[None]
        else:
            graph.type_bytes[matrix.type] += read_bytes
        if re.search(EXPERT_TENSORS, source.name):
            work.expert_read_bytes += read_bytes
            work.expert_macs += macs
        else:
            work.read_bytes += read_bytes
            work.macs += macs
