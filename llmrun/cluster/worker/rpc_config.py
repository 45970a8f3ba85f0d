"""This module defines the message that starts an `rpc_server` process."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RpcConfig:
    """Says which devices a ggml server process offers, where it listens, and whom it serves."""

    devices: tuple[str, ...]  # If it is empty, the GPUs are offered, or the CPU where there are none.
    threads: int
    with_ram: bool = False  # If no devices are named, the CPU is offered beside the GPUs.
    address: str = ""  # If it is empty, the process only lists the devices.
    only_port: int = 0  # If it is set, the process serves one connection, which must come from this loopback port.
