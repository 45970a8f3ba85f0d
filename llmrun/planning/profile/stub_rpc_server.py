"""A worker that only says yes, for dry loads. The real ones may be busy, and needn't be asked what a tensor weighs."""

import contextlib
import socket
import struct
import threading
from collections.abc import Sequence
from dataclasses import replace

from llmrun.rpc.protocol import BARE_HELLO, CPU_ALIGNMENT, NO_SIZE_LIMIT, Command
from llmrun.types.devices import Device
from llmrun.types.workers import Worker

_ADDRESS = 2**40  # of every buffer; the client only adds to it
_LONGEST_REQUEST = 2**26
_ANSWERS: dict[int, bytes] = {
    Command.HELLO: BARE_HELLO,
    Command.GET_ALIGNMENT: struct.pack("<Q", CPU_ALIGNMENT),
    Command.GET_MAX_SIZE: struct.pack("<Q", NO_SIZE_LIMIT),
    Command.BUFFER_GET_BASE: struct.pack("<Q", _ADDRESS),
    Command.GET_ALLOC_SIZE: bytes(8),  # the client then takes the tensor's own size
}


class StubRpcServer:
    """`devices` are those given, with the remote ones on a server that lasts as long as this process."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._remote = [device for device in devices if device.worker]
        self.devices = list(devices)
        self.buffer_bytes: dict[str, int] = {}  # of the last buffer that each device was asked for
        if self._remote:
            listener = socket.create_server(("127.0.0.1", 0))
            worker = Worker("the stand-in", f"127.0.0.1:{listener.getsockname()[1]}", ())
            for index, device in enumerate(self._remote):
                self.devices[devices.index(device)] = replace(device, worker=worker, index=index)
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError, struct.error, IndexError), connection, connection.makefile("rb") as stream:
            while True:
                command, length = struct.unpack("<BQ", stream.read(9))
                if length > _LONGEST_REQUEST:  # a dry load sends no data
                    return
                if answer := self._answer(command, stream.read(length)):
                    connection.sendall(struct.pack("<Q", len(answer)) + answer)

    def _answer(self, command: int, request: bytes) -> bytes | None:
        if command == Command.DEVICE_COUNT:
            return struct.pack("<I", len(self._remote))
        if command == Command.GET_DEVICE_MEMORY:  # llama.cpp's default split goes by it
            device = self._remote[struct.unpack("<I", request)[0]]
            return struct.pack("<QQ", device.free_bytes, device.total_bytes)
        if command == Command.ALLOC_BUFFER:
            index, size_bytes = struct.unpack("<IQ", request)
            self.buffer_bytes[self._remote[index].name] = size_bytes
            return struct.pack("<QQ", _ADDRESS, size_bytes)
        return _ANSWERS.get(command)
