"""mDNS. What it finds is a hint, which only a pinned certificate confirms."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from llmrun.cluster.pairing.code import PIN_BYTES
from llmrun.cluster.wire.messages import text
from llmrun.system.sockets import is_loopback

if TYPE_CHECKING:
    from zeroconf import ServiceInfo, Zeroconf

SWITCH_VARIABLE = "LLMRUN_NO_MDNS"

_SERVICE = "_llmrun._tcp.local."
_RECHECK_S = 2.0
_MOST_ADDRESSES, _MOST_WORKERS = 4, 64


@dataclass(frozen=True)
class Sighting:
    pin: str
    name: str
    endpoints: tuple[str, ...]
    build: str
    devices: tuple[tuple[str, int], ...]  # each one's description and total bytes


def own_addresses(bound_ip: str = "0.0.0.0") -> list[str]:
    """Where others can reach a socket that is bound there; the default route's first."""
    if bound_ip != "0.0.0.0":
        return [bound_ip]
    states = psutil.net_if_stats()
    found = [
        each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not is_loopback(each.address) and (name not in states or states[name].isup)
    ]
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as routed:
        routed.connect(("192.0.2.1", 9))  # which only looks the route up
        found.sort(key=lambda address: address != routed.getsockname()[0])
    return found or ["127.0.0.1"]


def advertise(
    pin: str, bound: tuple[str, int], name: str, build: str, devices: Sequence[tuple[str, int]], stop: threading.Event
) -> None:
    """Until told to stop, and anew whenever this machine's addresses change."""
    while not stop.is_set():
        addresses = own_addresses(bound[0])
        with _responder(addresses) as zeroconf:
            if zeroconf:
                from zeroconf import ServiceInfo

                lent = {f"device{index}": f"{total} {what[:80]}" for index, (what, total) in enumerate(devices[:8])}
                info = ServiceInfo(
                    _SERVICE,
                    _service_name(pin),
                    bound[1],
                    properties={"name": name, "build": build, **lent},
                    server=f"llmrun-{pin[: 2 * PIN_BYTES]}.local.",
                    parsed_addresses=addresses,
                )
                zeroconf.register_service(info, cooperating_responders=True)  # its name is a key's, so unique
            while not stop.wait(_RECHECK_S) and own_addresses(bound[0]) == addresses:
                pass


def locate(pin: str, timeout_s: float, found: Callable[[str], None]) -> None:
    """Calls `found` with each endpoint that claims to be that worker."""
    with _responder(own_addresses()) as zeroconf:
        if zeroconf and (info := zeroconf.get_service_info(_SERVICE, _service_name(pin), int(timeout_s * 1000))):
            for endpoint in _sighting(info).endpoints:
                found(endpoint)


def nearby(listen_s: float = 1.2) -> list[Sighting]:
    with _responder(own_addresses()) as zeroconf:
        if not zeroconf:
            return []
        from zeroconf import ServiceBrowser, ServiceInfo

        names: set[str] = set()
        ServiceBrowser(zeroconf, _SERVICE, handlers=[lambda name, **_: names.add(name)])
        time.sleep(listen_s)
        sightings = []
        for name in sorted(names)[:_MOST_WORKERS]:
            with contextlib.suppress(Exception):  # anybody may have written it
                if (info := ServiceInfo(_SERVICE, name)).request(zeroconf, 200):
                    sightings.append(_sighting(info))
        return [each for each in sightings if each.endpoints]


@contextlib.contextmanager
def _responder(addresses: Sequence[str]) -> "Iterator[Zeroconf | None]":
    """None where mDNS is turned off, has no network, or can't have its port."""
    zeroconf = None
    if not os.environ.get(SWITCH_VARIABLE) and not all(map(is_loopback, addresses)):
        from zeroconf import IPVersion, Zeroconf

        with contextlib.suppress(OSError, RuntimeError):
            zeroconf = Zeroconf(list(addresses), ip_version=IPVersion.V4Only)
    with zeroconf or contextlib.nullcontext():
        yield zeroconf


def _sighting(info: "ServiceInfo") -> Sighting:
    said = {key: text(value) for key, value in info.decoded_properties.items()}
    devices = [value.partition(" ") for key, value in sorted(said.items()) if key.startswith("device")]
    ips = [each for each in info.parsed_addresses() if ":" not in each and not is_loopback(each)]
    return Sighting(
        info.name.partition(".")[0],
        said.get("name", "")[:63],
        tuple(f"{ip}:{info.port}" for ip in ips[:_MOST_ADDRESSES] if info.port),
        said.get("build", ""),
        tuple((what, int(total)) for total, _, what in devices if total.isdecimal() and len(total) < 20),
    )


def _service_name(pin: str) -> str:
    return f"{pin[: 2 * PIN_BYTES]}.{_SERVICE}"
