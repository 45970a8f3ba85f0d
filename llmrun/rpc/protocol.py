"""Defines the version, commands and constants of ggml's RPC protocol, as in ggml-rpc.cpp."""

import enum

PROTOCOL = (10, 0, 2)  # the major, minor and patch version of the pinned llama.cpp

# RPC doesn't say what kind a device is, but only a CPU has both this alignment and this largest buffer.
CPU_ALIGNMENT = 32
NO_SIZE_LIMIT = 2**64 - 1

CAPABILITY_BYTES = 24  # each side's offer in HELLO; zeros offer nothing
MAX_WORKER_DEVICES = 64

# An answer to HELLO that offers neither RDMA nor ggml's own cache of tensors.
BARE_HELLO = bytes(PROTOCOL) + bytes(1 + CAPABILITY_BYTES)


class Command(enum.IntEnum):
    """The values of `enum rpc_cmd` that llmrun sends or relays."""

    ALLOC_BUFFER = 0
    GET_ALIGNMENT = 1
    GET_MAX_SIZE = 2
    BUFFER_GET_BASE = 3
    FREE_BUFFER = 4
    BUFFER_CLEAR = 5
    SET_TENSOR = 6
    SET_TENSOR_HASH = 7
    GET_TENSOR = 8
    COPY_TENSOR = 9
    GRAPH_COMPUTE = 10
    GET_DEVICE_MEMORY = 11
    INIT_TENSOR = 12
    GET_ALLOC_SIZE = 13
    HELLO = 14
    DEVICE_COUNT = 15
    GRAPH_RECOMPUTE = 16
    MEMSET_TENSOR = 17
    SET_TENSOR_2D = 18
    GET_TENSOR_2D = 19
