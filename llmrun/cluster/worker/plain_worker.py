"""A worker that speaks bare ggml RPC, to llmrun's --rpc and to stock llama.cpp alike."""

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


def checked_address(listen: str, insecure: bool) -> tuple[str, int]:
    with bind(*split_endpoint(listen, lowest_port=0), socket.AF_INET) as trial:
        ip, port = trial.getsockname()
    if not (insecure or is_loopback(ip)):
        raise ArgumentError(
            f"A plain worker on {ip} lets anyone who can reach its port run code on this machine. "
            "Add --insecure on a network that you trust, or keep to 127.0.0.1 and use an SSH tunnel."
        )
    return ip, port


def run(listen: str, devices: Sequence[str], threads: int, insecure: bool, say: Callable[[str], None]) -> NoReturn:
    """Until interrupted. A client can crash ggml's server, which is then started again."""
    ip, port = checked_address(listen, insecure)
    provision.ensure(rpc=True)
    listening = threading.Event()

    def announce(lent: list[Device]) -> None:
        # ggml says nothing when it starts to listen.
        for _ in range(600):
            with socket.socket() as knock:
                if knock.connect_ex(("127.0.0.1" if ip == "0.0.0.0" else ip, port)) == 0:
                    listening.set()
                    names = ", ".join(f"{device.name} ({device.description})" for device in lent)
                    say(f"Listening on {ip}:{port}, lending {names}.")
                    return
            time.sleep(0.05)

    while True:
        listening.clear()
        try:
            child_process.call(
                "llmrun.cluster.worker.rpc_server",
                "serves RPC",
                RpcConfig(tuple(devices), threads, address=f"{ip}:{port}"),
                lambda lent: threading.Thread(target=announce, args=(lent,), daemon=True).start(),
            )
        except EngineError as error:
            if not listening.is_set():
                raise
            say(f"{error}\nStarting it again.")
