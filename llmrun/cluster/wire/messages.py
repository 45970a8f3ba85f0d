"""This module sends and receives the small JSON messages that open each TLS connection, and the heartbeats.

A message is its length and a JSON object. A client's first one names the connection's purpose in `op`. One with an
`error` is a refusal, and an empty one is an acknowledgement or a heartbeat.
"""

import contextlib
import json
import socket
from typing import Any

from llmrun.errors import HandOverError, WorkerError
from llmrun.rpc.protocol import PROTOCOL
from llmrun.toolchain.source import VERSION

Message = dict[str, Any]

HEARTBEAT_S = 1.0

# A worker lists these as its features, if it can do more than the first release.
TOP_LOGITS = "top_logits"  # it knows the commands of `top_logits`
FILES_AND_ZLIB = "files_and_zlib"  # it knows the packets PLACES and DEFLATED of `weight_dedup`

_TUNNEL_VERSION = 1  # Raising it makes clients refuse workers of earlier releases. An optional field needs no new one.
_LENGTH_BYTES = 2
_MAX_MESSAGE_BYTES = 2**16 - 1
_MAX_ERROR_CHARACTERS = 1000


def build() -> str:
    """Returns the versions that a client and its worker must share, in words."""
    rpc = ".".join(map(str, PROTOCOL))
    return f"llama-cpp-python {VERSION}, RPC {rpc}, tunnel {_TUNNEL_VERSION}"


def send(connection: socket.socket, **message: object) -> None:
    """Sends the keywords as one message."""
    data = json.dumps(message).encode()[:_MAX_MESSAGE_BYTES]
    connection.sendall(len(data).to_bytes(_LENGTH_BYTES, "little") + data)


def receive(connection: socket.socket) -> Message:
    """Returns the next message. Raises WorkerError if it is a refusal, and OSError for anything that is no message."""
    try:
        size_bytes = int.from_bytes(_receive_exactly(connection, _LENGTH_BYTES), "little")
        message = json.loads(_receive_exactly(connection, size_bytes))
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ConnectionError("it speaks another protocol")
    if "error" in message:
        kind = HandOverError if message.get("hand_over") else WorkerError
        raise kind(text(message["error"], _MAX_ERROR_CHARACTERS))
    return message


def send_refusal(connection: socket.socket, error: Exception) -> None:
    """Sends the message that `receive` raises as that error."""
    send(connection, error=str(error), hand_over=isinstance(error, HandOverError))


def _receive_exactly(connection: socket.socket, size_bytes: int) -> bytes:
    data = b""
    while len(data) < size_bytes:
        more = connection.recv(size_bytes - len(data))
        if not more:
            raise ConnectionError("it closed the connection")
        data += more
    return data


def features_in(message: Message) -> list[str]:
    """Returns what a worker says that it can do beyond the first release, whose workers leave the field out."""
    features = message.get("features")
    return [text(each) for each in features] if isinstance(features, list) else []


def text(value: object, max_characters: int = 200) -> str:
    """Returns another machine's text as one short line that is safe to print on a terminal."""
    printable = "".join(each if each.isprintable() else " " for each in str(value)[:max_characters])
    return " ".join(printable.split())


def interrupt(connection: socket.socket) -> None:
    """Wakes the thread that waits on a connection, and ends the connection.

    It shuts down the socket beneath TLS, since after `SSLSocket.shutdown` a later send would go out in the clear.
    """
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
