"""The pairing code. It says where a worker is and which certificate is its own, and holds a secret for one use."""

import base64
import hashlib
import socket
import struct
from dataclasses import dataclass
from typing import Self

from llmrun.errors import ArgumentError

SECRET_BYTES, PIN_BYTES, MOST_ADDRESSES = 12, 16, 3

_VERSION, _CHECK_BYTES = 1, 2
_HEAD = struct.Struct(f"!B{PIN_BYTES}s{SECRET_BYTES}sH")  # and then four bytes for each address


@dataclass(frozen=True)
class Code:
    pin: str  # the start of the fingerprint
    secret: str
    endpoints: tuple[str, ...]  # IPv4 addresses, all with one port

    def __str__(self) -> str:
        ips, ports = zip(*(each.split(":") for each in self.endpoints[:MOST_ADDRESSES]), strict=True)
        body = _HEAD.pack(_VERSION, bytes.fromhex(self.pin), bytes.fromhex(self.secret), int(ports[0]))
        body += b"".join(map(socket.inet_aton, ips))
        return base64.b32encode(body + _check(body)).decode().rstrip("=").lower()

    @classmethod
    def parse(cls, text: str) -> Self:
        letters = "".join(text.split()).upper()  # a terminal may have wrapped it
        try:
            data = base64.b32decode(letters + "=" * (-len(letters) % 8))
        except ValueError:
            data = b""
        body, ips = data[:-_CHECK_BYTES], data[_HEAD.size : -_CHECK_BYTES]
        if not data or data[-_CHECK_BYTES:] != _check(body):
            raise ArgumentError("That is not a whole pairing code. Copy the line that `llmrun worker` printed.")
        if not ips or len(ips) % 4 or body[0] != _VERSION:
            raise ArgumentError("That code is from another version of llmrun. Run the same llmrun on both machines.")
        _, pin, secret, port = _HEAD.unpack_from(body)
        endpoints = tuple(f"{socket.inet_ntoa(ips[at : at + 4])}:{port}" for at in range(0, len(ips), 4))
        return cls(pin.hex(), secret.hex(), endpoints)


def _check(body: bytes) -> bytes:
    """Against slips of copying, not against forgery."""
    return hashlib.sha256(body).digest()[:_CHECK_BYTES]
