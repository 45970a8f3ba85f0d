"""Plays the workers in dry loads, with an RPC server that grants every allocation and allocates nothing.

The real workers may be busy with another model, and a dry load needs nothing from them.
"""

import contextlib
import socket
import struct
import threading
from collections.abc import Sequence
from dataclasses import replace

from llmrun.rpc import frames
from llmrun.rpc.protocol import BARE_HELLO, CPU_ALIGNMENT, NO_SIZE_LIMIT, Command
from llmrun.types.devices import Device
from llmrun.types.workers import Worker

_BUFFER_ADDRESS = 2**40  # of every buffer; the client only adds to it
_MAX_REQUEST_BYTES = 2**26
_ANSWERS: dict[int, bytes] = {
    Command.HELLO: BARE_HELLO,
    Command.GET_ALIGNMENT: struct.pack("<Q", CPU_ALIGNMENT),
    Command.GET_MAX_SIZE: struct.pack("<Q", NO_SIZE_LIMIT),
    Command.BUFFER_GET_BASE: struct.pack("<Q", _BUFFER_ADDRESS),
    Command.GET_ALLOC_SIZE: bytes(8),  # the client then takes the tensor's own size
}


class StubRpcServer:
    """Listens on loopback, in daemon threads, for as long as this process lasts.

    Its `devices` are those given, with every remote one moved to this server.
    """

    def __init__(self, devices: Sequence[Device]) -> None:
        self._remote = [device for device in devices if device.worker]
        self.devices = list(devices)
        self.buffer_bytes: dict[str, int] = {}  # of the last buffer that each device was asked for
        if self._remote:
            listener = socket.create_server(("127.0.0.1", 0))
            worker = Worker("stub", f"127.0.0.1:{listener.getsockname()[1]}", ())
            for index, device in enumerate(self._remote):
                self.devices[devices.index(device)] = replace(device, worker=worker, index=index)
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError, struct.error, IndexError), connection, connection.makefile("rb") as stream:
            while True:
                command, length = frames.read_head(stream)
                if length > _MAX_REQUEST_BYTES:  # a dry load sends no data
                    return
                if answer := self._answer(command, stream.read(length)):
                    connection.sendall(frames.answer(answer))

    def _answer(self, command: int, request: bytes) -> bytes | None:
        """Returns the reply, or None for a command that has none."""
        if command == Command.DEVICE_COUNT:
            return struct.pack("<I", len(self._remote))
        if command == Command.GET_DEVICE_MEMORY:  # llama.cpp's default split goes by it
            (index,) = frames.DEVICE_INDEX.unpack(request)
            device = self._remote[index]
            return frames.DEVICE_MEMORY.pack(device.free_bytes, device.total_bytes)
        if command == Command.ALLOC_BUFFER:
            index, size_bytes = frames.ALLOCATION.unpack(request)
            self.buffer_bytes[self._remote[index].name] = size_bytes
            return frames.BUFFER.pack(_BUFFER_ADDRESS, size_bytes)
        return _ANSWERS.get(command)
