"""This module advertises and finds workers by mDNS.

Anybody on the network can answer a query. So an answer is only a place to try, which the pinned certificate must
confirm.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from llmrun.cluster.pairing.code import PIN_DIGITS
from llmrun.cluster.wire.messages import text
from llmrun.system.sockets import is_loopback

if TYPE_CHECKING:
    from zeroconf import ServiceInfo, Zeroconf

SWITCH_VARIABLE = "LLMRUN_NO_MDNS"

_SERVICE = "_llmrun._tcp.local."
_RECHECK_S = 2.0
_RESOLVE_TIMEOUT_MS = 200

# These bound what is advertised, and what is taken from an advertisement.
_MAX_ADDRESSES = 4
_MAX_WORKERS = 64
_MAX_DEVICES = 8
_MAX_DESCRIPTION_CHARACTERS = 80
_MAX_NAME_CHARACTERS = 63
_MAX_SIZE_DIGITS = 19


@dataclass(frozen=True)
class Advertisement:
    """Holds what a worker on this network claims about itself."""

    pin: str
    name: str
    endpoints: tuple[str, ...]
    build: str
    devices: tuple[tuple[str, int], ...]  # each one's description and total bytes


def own_addresses(bound_ip: str = "0.0.0.0") -> list[str]:
    """Returns the IPv4 addresses where others can reach a socket that is bound there, the default route's first."""
    if bound_ip != "0.0.0.0":
        return [bound_ip]
    states = psutil.net_if_stats()
    found: list[str] = []
    for interface, addresses in psutil.net_if_addrs().items():
        if interface not in states or states[interface].isup:
            ips = [each.address for each in addresses if each.family == socket.AF_INET]
            found += [ip for ip in ips if not is_loopback(ip)]
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as routed:
        routed.connect(("192.0.2.1", 9))  # On a UDP socket this sends nothing, and only looks the route up.
        found.sort(key=lambda address: address != routed.getsockname()[0])
    return found or ["127.0.0.1"]


def advertise(
    pin: str, bound: tuple[str, int], name: str, build: str, devices: Sequence[tuple[str, int]], stop: threading.Event
) -> None:
    """Advertises a worker until `stop` is set, and does so anew whenever this machine's addresses change."""
    while not stop.is_set():
        addresses = own_addresses(bound[0])
        with _open_zeroconf(addresses) as zeroconf:
            if zeroconf:
                from zeroconf import ServiceInfo

                properties = {"name": name, "build": build}
                for index, (description, total_bytes) in enumerate(devices[:_MAX_DEVICES]):
                    properties[f"device{index}"] = f"{total_bytes} {description[:_MAX_DESCRIPTION_CHARACTERS]}"
                info = ServiceInfo(
                    _SERVICE,
                    _service_name(pin),
                    bound[1],
                    properties=properties,
                    server=f"llmrun-{pin[:PIN_DIGITS]}.local.",
                    parsed_addresses=addresses,
                )
                # The name comes from a key and is unique, so the check for a clash is skipped.
                zeroconf.register_service(info, cooperating_responders=True)
            while not stop.wait(_RECHECK_S) and own_addresses(bound[0]) == addresses:
                pass


def locate(pin: str, timeout_s: float, found: Callable[[str], None]) -> None:
    """Calls `found` with each endpoint that claims to be that worker."""
    with _open_zeroconf(own_addresses()) as zeroconf:
        if not zeroconf:
            return
        info = zeroconf.get_service_info(_SERVICE, _service_name(pin), int(timeout_s * 1000))
        if info:
            for endpoint in _read_advertisement(info).endpoints:
                found(endpoint)


def nearby(listen_s: float = 1.2) -> list[Advertisement]:
    """Listens for that long, and returns the workers that advertise themselves, paired or not."""
    with _open_zeroconf(own_addresses()) as zeroconf:
        if not zeroconf:
            return []
        from zeroconf import ServiceBrowser, ServiceInfo

        names: set[str] = set()
        ServiceBrowser(zeroconf, _SERVICE, handlers=[lambda name, **_: names.add(name)])
        time.sleep(listen_s)
        advertisements = []
        for name in sorted(names)[:_MAX_WORKERS]:
            with contextlib.suppress(Exception):  # Anybody may have written it.
                info = ServiceInfo(_SERVICE, name)
                if info.request(zeroconf, _RESOLVE_TIMEOUT_MS):
                    advertisements.append(_read_advertisement(info))
        return [each for each in advertisements if each.endpoints]


@contextlib.contextmanager
def _open_zeroconf(addresses: Sequence[str]) -> "Iterator[Zeroconf | None]":
    """Yields an mDNS client, or None where mDNS is turned off, has no network, or can't have its port."""
    zeroconf = None
    if not os.environ.get(SWITCH_VARIABLE) and not all(map(is_loopback, addresses)):
        from zeroconf import IPVersion, Zeroconf

        with contextlib.suppress(OSError, RuntimeError):
            zeroconf = Zeroconf(list(addresses), ip_version=IPVersion.V4Only)
    with zeroconf or contextlib.nullcontext():
        yield zeroconf


def _read_advertisement(info: "ServiceInfo") -> Advertisement:
    properties = {key: text(value) for key, value in info.decoded_properties.items()}
    devices = []
    for key, value in sorted(properties.items()):
        total, _, description = value.partition(" ")
        if key.startswith("device") and total.isdecimal() and len(total) <= _MAX_SIZE_DIGITS:
            devices.append((description, int(total)))
    ips = [each for each in info.parsed_addresses() if ":" not in each and not is_loopback(each)]
    return Advertisement(
        pin=info.name.partition(".")[0],
        name=properties.get("name", "")[:_MAX_NAME_CHARACTERS],
        endpoints=tuple(f"{ip}:{info.port}" for ip in ips[:_MAX_ADDRESSES] if info.port),
        build=properties.get("build", ""),
        devices=tuple(devices),
    )


def _service_name(pin: str) -> str:
    return f"{pin[:PIN_DIGITS]}.{_SERVICE}"
