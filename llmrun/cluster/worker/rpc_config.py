"""What a ggml server process is to lend."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RpcConfig:
    devices: tuple[str, ...]  # none is the GPUs, or else the CPU
    threads: int
    with_ram: bool = False  # the CPU beside those GPUs too
    address: str = ""  # with none, it only lists the devices
    only_port: int = 0  # the one connection to serve comes from this port on loopback
