"""A worker that only says yes, for dry loads. The real ones may be busy, and needn't be asked what a tensor weighs."""

import contextlib
import socket
import struct
import threading
from collections.abc import Sequence
from dataclasses import replace

from llmrun.devices import Device
from llmrun.rpc import CPU_ALIGNMENT, NO_SIZE_LIMIT, PROTOCOL, Command, Worker

_ADDRESS = 2**40  # of every buffer; the client only adds to it
_ANSWERS = {
    Command.HELLO: bytes(PROTOCOL) + bytes(25),
    Command.GET_ALIGNMENT: struct.pack("<Q", CPU_ALIGNMENT),
    Command.GET_MAX_SIZE: struct.pack("<Q", NO_SIZE_LIMIT),
    Command.BUFFER_GET_BASE: struct.pack("<Q", _ADDRESS),
    Command.GET_ALLOC_SIZE: bytes(8),  # the client then takes the tensor's own size
}


def stand_ins(devices: Sequence[Device]) -> list[Device]:
    """The same devices, with the remote ones on a server that lasts as long as this process."""
    remote = [device for device in devices if device.kind == "remote"]
    if not remote:
        return list(devices)
    memory = tuple((device.free_bytes, device.total_bytes) for device in remote)  # llama.cpp's default split reads it
    listener = socket.create_server(("127.0.0.1", 0))
    worker = Worker("the stand-in", f"127.0.0.1:{listener.getsockname()[1]}", memory)

    def accept() -> None:
        while True:
            threading.Thread(target=_serve, args=(listener.accept()[0], memory), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return [replace(each, worker=worker, index=remote.index(each)) if each in remote else each for each in devices]


def _serve(connection: socket.socket, memory: Sequence[tuple[int, int]]) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError, struct.error, IndexError), connection, connection.makefile("rb") as stream:
        while True:
            command, length = struct.unpack("<BQ", stream.read(9))
            request = stream.read(min(length, 2**16))
            for done in range(len(request), length, 2**20):
                stream.read(min(length - done, 2**20))
            if command == Command.DEVICE_COUNT:
                answer = struct.pack("<I", len(memory))
            elif command == Command.GET_DEVICE_MEMORY:
                answer = struct.pack("<QQ", *memory[struct.unpack("<I", request)[0]])
            elif command == Command.ALLOC_BUFFER:
                answer = struct.pack("<Q", _ADDRESS) + request[4:]
            elif not (answer := _ANSWERS.get(command, b"")):
                continue
            connection.sendall(struct.pack("<Q", len(answer)) + answer)
