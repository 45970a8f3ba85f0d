"""Finds out which workers share a machine, and so its memory, with one another or with the host."""

import contextlib
from collections.abc import Iterator

import psutil

from llmrun.planning.search.budgets import THIS_MACHINE
from llmrun.system.machine import machine_id
from llmrun.types.workers import Worker


def machine_of(worker: Worker) -> str:
    """Returns a name that is the same for all workers on one machine, and is THIS_MACHINE for those on the host."""
    if worker.paired:
        return THIS_MACHINE if worker.paired.machine == machine_id() else worker.paired.machine
    return machine_at(worker.address)


def machine_at(address: str) -> str:
    """Returns the machine of a plain worker. One behind an SSH tunnel is taken to have a machine to itself."""
    ip, _, port = address.partition(":")
    own_ips = (each.address for interface in psutil.net_if_addrs().values() for each in interface)
    if not (ip.startswith("127.") or ip in own_ips):
        return ip
    return address if int(port) in _tunnel_ports() else THIS_MACHINE


def _tunnel_ports() -> Iterator[int]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):  # Windows has processes that can't even be named
            if process.name() in ("ssh", "ssh.exe"):
                yield from (each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN)
