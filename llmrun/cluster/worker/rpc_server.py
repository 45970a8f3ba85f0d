"""The child process that runs ggml's RPC server, which has no way to stop."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Sequence

import psutil

from llmrun.cluster.worker.rpc_config import RpcConfig
from llmrun.errors import ArgumentError, WorkerError
from llmrun.system.child_process import answer, leave
from llmrun.toolchain import aligned_new
from llmrun.types.devices import CPU, Device, find

# Of a plain worker's client: a first probe after 15 s of silence, and the end after three more, 5 s apart.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


def serve(offer: RpcConfig, announce: Callable[[list[Device]], None]) -> list[Device]:
    aligned_new.preload()
    if offer.only_port:
        os.environ["GGML_RPC_NO_RDMA"] = "1"
    from llmrun.native.devices import local_devices, serve_rpc
    from llmrun.native.log import recording

    with recording():
        devices = _chosen(offer, local_devices())
    if not offer.address:
        return devices
    announce(devices)
    arrivals = itertools.count()
    serve_rpc(offer.address, devices, offer.threads, lambda: _admit(offer, next(arrivals)))
    raise WorkerError(f"llama.cpp's RPC server could not listen on {offer.address}. Check that the port is free.")


def _chosen(offer: RpcConfig, found: Sequence[Device]) -> list[Device]:
    if devices := [find(name, found) for name in offer.devices]:
        if len(set(devices)) < len(devices):
            raise ArgumentError(f"--device {','.join(offer.devices)} names a device twice. Name it once.")
        return devices
    gpus = [each for each in found if each.default]
    with_cpu = not gpus or (offer.with_ram and not any(each.is_unified for each in gpus))
    return gpus + [find(CPU, found)] * with_cpu


def _admit(offer: RpcConfig, earlier: int) -> None:
    """ggml has accepted a connection, and not yet read from it."""
    port, peers = int(offer.address.rpartition(":")[2]), []
    try:
        peers = [each for each in psutil.Process().net_connections("tcp4") if each.raddr and each.laddr[1] == port]
    finally:  # any user of this machine can connect to a loopback port
        if offer.only_port and (earlier or [each.raddr for each in peers] != [("127.0.0.1", offer.only_port)]):
            leave(1)
    # ggml would wait for ever for a client that has vanished, and serve nobody else.
    for each in peers if not offer.only_port else ():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


if __name__ == "__main__":
    answer(serve)
