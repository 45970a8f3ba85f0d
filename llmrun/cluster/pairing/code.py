"""This module writes and reads pairing codes: a head, the worker's IP addresses and a checksum, in base32."""

import base64
import hashlib
import socket
import struct
from dataclasses import dataclass
from typing import Self

from llmrun.errors import ArgumentError

SECRET_BYTES = 12
PIN_BYTES = 16
PIN_DIGITS = 2 * PIN_BYTES  # in hexadecimal

_VERSION = 1
_MAX_ADDRESSES = 3
_HEAD = struct.Struct(f"!B{PIN_BYTES}s{SECRET_BYTES}sH")  # the version, pin, secret and port
_IP_BYTES = 4
_CHECKSUM_BYTES = 2


@dataclass(frozen=True)
class Code:
    """Says where a worker is and which certificate is its own, and holds a secret that works once."""

    pin: str  # the start of the fingerprint of the worker's certificate
    secret: str
    endpoints: tuple[str, ...]  # IPv4 addresses, all with one port

    def __str__(self) -> str:
        ips, ports = zip(*(each.split(":") for each in self.endpoints[:_MAX_ADDRESSES]), strict=True)
        body = _HEAD.pack(_VERSION, bytes.fromhex(self.pin), bytes.fromhex(self.secret), int(ports[0]))
        body += b"".join(map(socket.inet_aton, ips))
        return base64.b32encode(body + _checksum(body)).decode().rstrip("=").lower()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Returns the code that a user pasted. Raises ArgumentError if it is cut, mistyped or of another version."""
        letters = "".join(text.split()).upper()  # A terminal may have wrapped it.
        padding = "=" * (-len(letters) % 8)  # Base32 comes in groups of eight letters.
        try:
            data = base64.b32decode(letters + padding)
        except ValueError:
            data = b""
        body = data[:-_CHECKSUM_BYTES]
        if not data or data[-_CHECKSUM_BYTES:] != _checksum(body):
            raise ArgumentError("That is not a whole pairing code. Copy the line that `llmrun worker` printed.")
        ips = body[_HEAD.size :]
        if not ips or len(ips) % _IP_BYTES or body[0] != _VERSION:
            raise ArgumentError("That code is from another version of llmrun. Run the same llmrun on both machines.")
        _, pin, secret, port = _HEAD.unpack_from(body)
        endpoints = tuple(
            f"{socket.inet_ntoa(ips[at : at + _IP_BYTES])}:{port}" for at in range(0, len(ips), _IP_BYTES)
        )
        return cls(pin.hex(), secret.hex(), endpoints)


def _checksum(body: bytes) -> bytes:
    """Returns a checksum that catches slips of copying. It is no defence against forgery."""
    return hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]
