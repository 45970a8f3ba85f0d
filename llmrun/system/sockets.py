"""Takes a port for the server or a worker, and parses addresses."""

import ipaddress
import os
import re
import socket

from llmrun.errors import ArgumentError, Error


def bind(host: str, port: int, family: int = socket.AF_UNSPEC) -> socket.socket:
    """Returns a socket that is bound but not yet listening, so that a taken port is reported before any long work."""
    try:
        found = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ArgumentError(f"{host!r} is not an address to listen on. Use 127.0.0.1, or 0.0.0.0 for all.") from None
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)  # IPv4 if it has both
    bound = socket.socket(family, kind, protocol)
    if os.name == "posix":  # on Windows this would let two programs take one port
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise Error(f"Can't listen on {host}:{port}: {error.strerror}. Pick another address or port.") from None
    return bound


def listen(bound: socket.socket) -> socket.socket:
    """Makes a bound socket listen, and returns it. Raises Error if another program took the port in the meantime."""
    host, port = bound.getsockname()[:2]
    try:
        bound.listen()
    except OSError as error:
        bound.close()
        raise Error(f"Can't listen on {host}:{port}: {error.strerror}. Pick another port.") from None
    return bound


def is_loopback(address: str) -> bool:
    """Returns whether a text is a loopback IP address, also one of IPv4 mapped into IPv6."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:  # a proxy may forward anything
        return False
    return bool((getattr(ip, "ipv4_mapped", None) or ip).is_loopback)


def split_endpoint(endpoint: str, lowest_port: int = 1) -> tuple[str, int]:
    """Returns the host and the port of a worker's `HOST:PORT`, or raises ArgumentError."""
    match = re.fullmatch(r"([A-Za-z0-9_][A-Za-z0-9_.-]{0,252}):([0-9]{1,5})", endpoint)
    if not match or not lowest_port <= int(match[2]) <= 65535:
        raise ArgumentError(
            f"{endpoint!r} is not a worker's address. Write HOST:PORT with a host name or an IPv4 address, "
            "such as 10.0.0.2:50052; llama.cpp's RPC has no IPv6."
        )
    return match[1], int(match[2])
