"""This module runs a plain worker, which speaks bare ggml RPC to llmrun's --rpc and to stock llama.cpp alike.

It takes one client at a time, and has no authentication and no weight cache.
"""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from llmrun.cluster.worker.rpc_config import RpcConfig
from llmrun.errors import ArgumentError, EngineError
from llmrun.system import child_process
from llmrun.system.sockets import bind, is_loopback, split_endpoint
from llmrun.toolchain import provision
from llmrun.types.devices import Device

_START_POLLS = 600
_START_POLL_S = 0.05


def checked_address(listen: str, insecure: bool) -> tuple[str, int]:
    """Returns the address and port that `listen` binds to. Raises unless that is on loopback or `insecure` is set."""
    with bind(*split_endpoint(listen, lowest_port=0), socket.AF_INET) as trial:
        ip, port = trial.getsockname()
    if not (insecure or is_loopback(ip)):
        raise ArgumentError(
            f"A plain worker on {ip} lets anyone who can reach its port run code on this machine. "
            "Add --insecure on a network that you trust, or keep to 127.0.0.1 and use an SSH tunnel."
        )
    return ip, port


def run(listen: str, devices: Sequence[str], threads: int, insecure: bool, say: Callable[[str], None]) -> NoReturn:
    """Serves until it is interrupted. A client can crash ggml's server, which is then started again."""
    ip, port = checked_address(listen, insecure)
    provision.ensure(rpc=True)
    listening = threading.Event()

    def announce(offered: list[Device]) -> None:
        if _wait_until_listening(ip, port):
            listening.set()
            names = ", ".join(f"{device.name} ({device.description})" for device in offered)
            say(f"Listening on {ip}:{port}, lending {names}.")

    while True:
        listening.clear()
        try:
            child_process.call(
                "llmrun.cluster.worker.rpc_server",
                "serves RPC",
                RpcConfig(tuple(devices), threads, address=f"{ip}:{port}"),
                lambda offered: threading.Thread(target=announce, args=(offered,), daemon=True).start(),
            )
        except EngineError as error:
            if not listening.is_set():  # No client crashed it, so it would only fail again.
                raise
            say(f"{error}\nStarting it again.")


def _wait_until_listening(ip: str, port: int) -> bool:
    """Returns whether the port came to accept connections in time. ggml says nothing when it starts to listen."""
    host = "127.0.0.1" if ip == "0.0.0.0" else ip
    for _ in range(_START_POLLS):
        with socket.socket() as trial:
            if trial.connect_ex((host, port)) == 0:
                return True
        time.sleep(_START_POLL_S)
    return False
