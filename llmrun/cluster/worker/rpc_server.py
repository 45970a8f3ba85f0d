"""This module is the child process that runs ggml's RPC server, which can only be stopped by ending its process."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from llmrun.cluster.worker.rpc_config import RpcConfig
from llmrun.errors import ArgumentError, WorkerError
from llmrun.system.child_process import answer, leave
from llmrun.toolchain import aligned_new
from llmrun.types.devices import CPU, Device, DeviceList, find

# A plain worker probes its client after 15 s of silence, and gives it up after three more probes, 5 s apart.
# macOS calls the first option TCP_KEEPALIVE.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


def serve(config: RpcConfig, announce: Callable[[list[Device]], None]) -> DeviceList:
    """Returns the chosen devices if `config` has no address. Otherwise it announces them, and serves for ever."""
    aligned_new.preload()
    if config.only_port:
        os.environ["GGML_RPC_NO_RDMA"] = "1"  # RDMA would go round the tunnel.
    # These load llama.cpp, which must come after the allocator.
    from llmrun.native.devices import local_devices, serve_rpc
    from llmrun.native.library import commit
    from llmrun.native.log import recording

    with recording():
        devices = _choose_devices(config, local_devices())
    if not config.address:
        return DeviceList(devices, commit())
    announce(devices)
    counter = itertools.count()
    serve_rpc(config.address, devices, config.threads, lambda: _on_accept(config, is_first=next(counter) == 0))
    raise WorkerError(f"llama.cpp's RPC server could not listen on {config.address}. Check that the port is free.")


def _choose_devices(config: RpcConfig, found: Sequence[Device]) -> list[Device]:
    if config.devices:
        devices = [find(name, found) for name in config.devices]
        if len(set(devices)) < len(devices):
            raise ArgumentError(f"--device {','.join(config.devices)} names a device twice. Name it once.")
        return devices
    cpu = find(CPU, found)
    gpus = [each for each in found if each.default]
    if not gpus:
        return [cpu]
    # A GPU with unified memory offers the RAM already.
    if config.with_ram and not any(each.is_unified for each in gpus):
        return [*gpus, cpu]
    return gpus


def _on_accept(config: RpcConfig, *, is_first: bool) -> None:
    """Checks or prepares a connection that ggml has accepted, before ggml reads from it."""
    port = int(config.address.rpartition(":")[2])
    if config.only_port:
        _exit_unless_from_worker(port, config.only_port, is_first=is_first)
        return
    for connection in _connections_to(port):
        _enable_keepalive(connection.fd)


def _exit_unless_from_worker(port: int, worker_port: int, *, is_first: bool) -> None:
    """Ends the process unless its one client is the worker. Any user of the machine can connect to a loopback port."""
    is_worker = False
    try:
        is_worker = [each.raddr for each in _connections_to(port)] == [("127.0.0.1", worker_port)]
    finally:  # A client that can't be identified is refused too.
        if not (is_first and is_worker):
            leave(1)


def _connections_to(port: int) -> list[Any]:
    """Returns psutil's entries for the connections that this process has accepted on that port."""
    return [each for each in psutil.Process().net_connections("tcp4") if each.raddr and each.laddr[1] == port]


def _enable_keepalive(descriptor: int) -> None:
    """Makes the system notice a client that has vanished. ggml would wait for it for ever, and serve nobody else."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


if __name__ == "__main__":
    answer(serve)
