"""Finds devices, and maps them to ggml's handles."""

import ctypes
import os
from collections.abc import Callable, Sequence

from llmrun.errors import WorkerError
from llmrun.native.library import DeviceProps, ggml, initialise
from llmrun.native.log import listening
from llmrun.types.devices import Device, remote_devices
from llmrun.types.workers import Worker

_KINDS = {0: "cpu", 1: "gpu", 2: "igpu"}  # the others, such as BLAS, hold no layers


def prepare_for(workers: Sequence[Worker]) -> None:
    """Before any context is made in this process."""
    if not all(device.is_processor for device in remote_devices(workers)):
        # RPC claims that every worker can do every operation, but Vulkan, SYCL and older GPUs lack row-list attention.
        os.environ.setdefault("LLAMA_KV_ROWS_DISABLE", "1")
    if workers:
        # In split mode "tensor", a worker would open a second port on all interfaces, whatever it was told.
        os.environ.setdefault("GGML_RPC_NO_COMM", "1")


def all_devices(workers: Sequence[Worker]) -> list[Device]:
    """In llama.cpp's order, which is what the shares of a tensor split refer to."""
    return [*remote_devices(workers), *local_devices()]


def local_devices() -> list[Device]:
    initialise()
    found: list[tuple[DeviceProps, str, bytes]] = []
    for index in range(ggml.ggml_backend_dev_count()):
        device = ggml.ggml_backend_dev_get(index)
        backend = ggml.ggml_backend_reg_name(ggml.ggml_backend_dev_backend_reg(device))
        if backend != b"RPC":  # a program that uses to_c may have registered workers of its own
            props = DeviceProps()
            ggml.ggml_backend_dev_get_props(device, ctypes.byref(props))
            if props.type in _KINDS:
                found.append((props, _KINDS[props.type], backend))

    # llama.cpp's default: each discrete GPU once, though two backends see it; else one backend's integrated GPUs.
    gpus = {props.device_id or props.name: props.name for props, kind, _ in reversed(found) if kind == "gpu"}
    igpus = [(props.name, backend) for props, kind, backend in found if kind == "igpu"]
    default = list(gpus.values()) or [name for name, backend in igpus if backend == igpus[0][1]]
    return [
        Device(
            props.name.decode(),
            kind,
            props.description.decode(errors="replace").strip(),
            props.memory_free,
            props.memory_total,
            default=props.name in default,
        )
        for props, kind, _ in found
    ]


def handle(device: Device) -> int:
    if device.worker is None:
        return int(ggml.ggml_backend_dev_by_name(device.name.encode()))
    # Never registered with ggml: a registered worker can't be removed, and would join every later default split.
    registry = ggml.ggml_backend_rpc_add_server(device.worker.address.encode())
    if not registry or device.index >= ggml.ggml_backend_reg_dev_count(registry):
        raise WorkerError(f"Worker {device.worker.name} changed or went away just after it answered. Try again.")
    return int(ggml.ggml_backend_reg_dev_get(registry, device.index))


def free_bytes(device: Device) -> int:
    """Now, as far as ggml knows. It calls all of a CPU's memory free."""
    props = DeviceProps()
    ggml.ggml_backend_dev_get_props(handle(device), ctypes.byref(props))
    return int(props.memory_free)


def buffer_type(device: Device) -> int:
    return int(ggml.ggml_backend_dev_buffer_type(handle(device)))


def names_in_log(device: Device) -> tuple[str, str]:
    """What llama.cpp calls the device, and its buffers."""
    return ggml.ggml_backend_dev_name(handle(device)).decode(), ggml.ggml_backend_buft_name(
        buffer_type(device)
    ).decode()


def serve_rpc(address: str, devices: Sequence[Device], threads: int, on_accept: Callable[[], None]) -> None:
    """Lends the devices over bare RPC. It can't be stopped, and returns only if it fails.

    ggml has no hook for a new client, but it logs one before it reads a byte.
    """
    handles = (ctypes.c_void_p * len(devices))(*map(handle, devices))
    with listening(lambda text: on_accept() if text.startswith("Accepted client connection") else None):
        ggml.ggml_backend_rpc_start_server(address.encode(), None, threads, len(devices), handles)
