"""Which workers share a machine, with one another or with the host."""

import contextlib
from collections.abc import Iterator

import psutil

from llmrun.planning.search.budgets import HERE
from llmrun.system.machine import machine_id
from llmrun.types.workers import Worker


def machine_of(worker: Worker) -> str:
    if worker.paired:
        return HERE if worker.paired.machine == machine_id() else worker.paired.machine
    return machine_at(worker.address)


def machine_at(address: str) -> str:
    """The same for workers on one machine. Behind an SSH tunnel, each is taken to be on its own."""
    ip, _, port = address.partition(":")
    own = (each.address for interface in psutil.net_if_addrs().values() for each in interface)
    if not (ip.startswith("127.") or ip in own):
        return ip
    return address if int(port) in _tunnel_ports() else HERE


def _tunnel_ports() -> Iterator[int]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):  # Windows has processes that can't even be named
            if process.name() in ("ssh", "ssh.exe"):
                yield from (each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN)
