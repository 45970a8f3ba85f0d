"""Finds devices, and maps them to ggml's handles."""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmrun.errors import WorkerError
from llmrun.native.library import DeviceProps, ggml, initialise
from llmrun.native.log import listening
from llmrun.types.devices import Device, remote_devices
from llmrun.types.workers import Worker

_KINDS = {0: "cpu", 1: "gpu", 2: "igpu"}  # the others, such as BLAS, hold no layers


class _LocalDevice(NamedTuple):
    props: DeviceProps
    kind: str
    backend: bytes


def prepare_for(workers: Sequence[Worker]) -> None:
    """Sets llama.cpp's variables for these workers. It must be called before this process makes any context."""
    if not all(device.is_processor for device in remote_devices(workers)):
        # RPC claims that every worker can do every operation, but Vulkan, SYCL and older GPUs lack row-list attention.
        # Without it, attention passes over the whole used pool, so a full cache slows it.
        os.environ.setdefault("LLAMA_KV_ROWS_DISABLE", "1")
    if workers:
        # In split mode "tensor", a worker would open a second port on all interfaces, whatever it was told.
        os.environ.setdefault("GGML_RPC_NO_COMM", "1")


def all_devices(workers: Sequence[Worker]) -> list[Device]:
    """Returns the devices in llama.cpp's order, which is what the shares of a tensor split refer to."""
    return [*remote_devices(workers), *local_devices()]


def local_devices() -> list[Device]:
    """Returns this machine's CPU and GPUs, as ggml's backends see them."""
    initialise()
    found = []
    for index in range(ggml.ggml_backend_dev_count()):
        device = ggml.ggml_backend_dev_get(index)
        backend = ggml.ggml_backend_reg_name(ggml.ggml_backend_dev_backend_reg(device))
        if backend != b"RPC":  # a program that uses to_c may have registered workers of its own
            props = DeviceProps()
            ggml.ggml_backend_dev_get_props(device, ctypes.byref(props))
            if props.type in _KINDS:
                found.append(_LocalDevice(props, _KINDS[props.type], backend))
    default_names = _default_names(found)
    return [
        Device(
            props.name.decode(),
            kind,
            props.description.decode(errors="replace").strip(),
            props.memory_free,
            props.memory_total,
            default=props.name in default_names,
        )
        for props, kind, _ in found
    ]


def _default_names(found: Sequence[_LocalDevice]) -> list[bytes]:
    """Names the devices that llama.cpp uses by default.

    Those are the discrete GPUs, each once though two backends see it, or else one backend's integrated GPUs.
    """
    discrete: dict[bytes, bytes] = {}
    for props, kind, _ in found:
        if kind == "gpu":
            discrete.setdefault(props.device_id or props.name, props.name)
    if discrete:
        return list(discrete.values())
    integrated = [each for each in found if each.kind == "igpu"]
    return [each.props.name for each in integrated if each.backend == integrated[0].backend]


def handle(device: Device) -> int:
    """Returns the device's `ggml_backend_dev_t`. For a worker's device, this connects to the worker."""
    if device.worker is None:
        return int(ggml.ggml_backend_dev_by_name(device.name.encode()))
    # Never registered with ggml: a registered worker can't be removed, and would join every later default split.
    address = device.worker.relay_address or device.worker.address
    registry = ggml.ggml_backend_rpc_add_server(address.encode())
    if not registry or device.index >= ggml.ggml_backend_reg_dev_count(registry):
        raise WorkerError(f"Worker {device.worker.name} changed or went away just after it answered. Try again.")
    return int(ggml.ggml_backend_reg_dev_get(registry, device.index))


def free_bytes(device: Device) -> int:
    """Returns the memory that is free now, as far as ggml knows. It calls all of a CPU's memory free."""
    props = DeviceProps()
    ggml.ggml_backend_dev_get_props(handle(device), ctypes.byref(props))
    return int(props.memory_free)


def buffer_type(device: Device) -> int:
    return int(ggml.ggml_backend_dev_buffer_type(handle(device)))


def names_in_log(device: Device) -> tuple[str, str]:
    """Returns what llama.cpp calls the device, and what it calls the device's buffers."""
    device_name = ggml.ggml_backend_dev_name(handle(device))
    buffer_name = ggml.ggml_backend_buft_name(buffer_type(device))
    return device_name.decode(), buffer_name.decode()


def serve_rpc(address: str, devices: Sequence[Device], threads: int, on_accept: Callable[[], None]) -> None:
    """Lends the devices over bare RPC. It can't be stopped, and returns only if it fails.

    ggml has no hook for a new client, but it logs one before it reads a byte.
    """

    def read_log(text: str) -> None:
        if text.startswith("Accepted client connection"):
            on_accept()

    handles = (ctypes.c_void_p * len(devices))(*map(handle, devices))
    with listening(read_log):
        ggml.ggml_backend_rpc_start_server(address.encode(), None, threads, len(devices), handles)
