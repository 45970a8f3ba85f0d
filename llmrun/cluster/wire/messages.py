"""Small JSON messages over TLS. A connection's first one names its purpose in `op`."""

import contextlib
import json
import socket
from typing import Any

from llmrun.errors import WorkerError
from llmrun.rpc.protocol import PROTOCOL
from llmrun.toolchain.source import VERSION

Message = dict[str, Any]

BEAT_S = 1.0
_TUNNEL_VERSION = 1
_LONGEST_BYTES = 2**16 - 1


def build() -> str:
    """Both ends must have the same."""
    rpc = ".".join(map(str, PROTOCOL))
    return f"llama-cpp-python {VERSION}, RPC {rpc}, tunnel {_TUNNEL_VERSION}"


def send(connection: socket.socket, **message: object) -> None:
    data = json.dumps(message).encode()[:_LONGEST_BYTES]
    connection.sendall(len(data).to_bytes(2, "little") + data)


def receive(connection: socket.socket) -> Message:
    """Raises OSError for anything but a message, and WorkerError for one that is a refusal."""
    try:
        message = json.loads(receive_bytes(connection, int.from_bytes(receive_bytes(connection, 2), "little")))
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ConnectionError("it speaks another protocol")
    if "error" in message:
        raise WorkerError(text(message["error"], 1000))
    return message


def receive_bytes(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("it closed the connection")
        data += more
    return data


def text(value: object, length: int = 200) -> str:
    """A peer's words, as one harmless line."""
    return " ".join("".join(each if each.isprintable() else " " for each in str(value)[:length]).split())


def interrupt(connection: socket.socket) -> None:
    """Wakes the thread that waits on it. TLS's own `shutdown` would go on to send in the clear."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
