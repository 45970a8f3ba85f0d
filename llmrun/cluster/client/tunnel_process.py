"""The client's end of the tunnel. ggml connects again and again; all of that is one session to the worker."""

import collections
import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import psutil

from llmrun.cluster.client import connect
from llmrun.cluster.client.tunnel import Loaded, Loss, Route
from llmrun.cluster.pairing.identity import identity_in
from llmrun.cluster.pairing.peers import client_folder
from llmrun.cluster.wire import frames, messages
from llmrun.cluster.wire.weight_dedup import Sender
from llmrun.errors import Error, WorkerError
from llmrun.rpc.protocol import BARE_HELLO, Command
from llmrun.system.child_process import Parent, leave
from llmrun.types.workers import Worker

SILENCE_S = 8.0  # after which a worker counts as lost. It beats every second, whatever it computes.

_SMALLEST_WEIGHTS_BYTES = 256
_PROGRESS_S = 0.1


class Line:
    """To one worker, opened at first use: one connection for RPC, and one for heartbeats."""

    def __init__(self, worker: Worker, route: Route, context: ssl.SSLContext, parent: Parent) -> None:
        self._worker, self._route, self._context, self._parent = worker, route, context, parent
        self.listener = socket.create_server(("127.0.0.1", 0))
        self._is_loading = route.has_weights
        self._devices: dict[int, int] = {}  # by a buffer's address
        self._loaded_bytes = collections.Counter[int]()
        self._reported_at = self._active_at = 0.0

    def run(self) -> NoReturn:
        local = accept_own(self.listener, self._route.parent_pid)
        beats = self._open("hold", purpose=self._route.purpose)
        threading.Thread(target=self.guarded, args=(lambda: self._follow(beats),), daemon=True).start()
        remote = self._open("rpc")
        remote.settimeout(None)
        answers = remote.makefile("rb", 2**16)
        sender = Sender(remote.sendall, answers)
        while True:
            with local, local.makefile("rb", 2**16) as requests, contextlib.suppress(_ClientLeft):
                self._relay(_Local(local, requests), sender, answers)
            local = accept_own(self.listener, self._route.parent_pid)

    def guarded(self, function: Callable[[], NoReturn]) -> NoReturn:
        try:
            function()
        except WorkerError as error:
            cause = str(error).rstrip(".")
        except Exception as error:
            time.sleep(0.1)  # the heartbeats may yet bring the worker's own account
            cause = connect.cause_of(error)
        self._parent.send(Loss(self._worker.name, cause))
        leave()

    def _open(self, op: str, **more: object) -> ssl.SSLSocket:
        paired = self._worker.paired
        assert paired
        connection = connect.connect(paired.endpoint, paired.fingerprint, self._context, SILENCE_S)
        messages.receive(connection)
        messages.send(connection, op=op, session=self._route.session, **more)
        messages.receive(connection)
        return connection

    def _follow(self, beats: ssl.SSLSocket) -> NoReturn:
        beats.settimeout(messages.BEAT_S)
        silent_beats = 0  # counted, not timed, so that this machine's own sleep is not held against the worker
        while silent_beats * messages.BEAT_S < SILENCE_S:
            try:
                messages.receive(beats)
                messages.send(beats)
                silent_beats = 0
            except TimeoutError:  # on a link that a load fills, beats wait their turn
                silent_beats = 0 if time.monotonic() - self._active_at < messages.BEAT_S else silent_beats + 1
        raise WorkerError(f"it has been silent for {SILENCE_S:g} seconds, so it is asleep, frozen or cut off")

    def _relay(self, local: "_Local", sender: Sender, answers: frames.Readable) -> NoReturn:
        while True:
            command, size = frames.HEAD.unpack(head := local.read(frames.HEAD.size))
            start = local.read(min(size, frames.TENSOR_HEAD_BYTES))
            if command == Command.HELLO:
                local.send(frames.answer(BARE_HELLO))
                continue
            sender.write(head + start)
            is_weights = self._is_loading and command == Command.SET_TENSOR
            for piece in frames.pieces(local, size - len(start)):
                sender.write(piece, is_weights and len(piece) >= _SMALLEST_WEIGHTS_BYTES)
                if is_weights:
                    self._count(self._devices.get(frames.TENSOR_BUFFER.unpack_from(start)[0], 0), len(piece))
            if command in frames.UNHURRIED:
                continue
            sender.flush()
            if command in frames.ANSWERED:
                answer = frames.pass_answer(answers, local.send)
                self._active_at = time.monotonic()
                if command == Command.ALLOC_BUFFER:
                    self._devices[frames.BUFFER.unpack(answer)[0]] = frames.ALLOCATION.unpack(start)[0]
            elif command == Command.GRAPH_COMPUTE:  # from here on, tensors follow from what people write
                self._is_loading = False

    def _count(self, device: int, size_bytes: int) -> None:
        self._loaded_bytes[device] += size_bytes
        self._active_at = now = time.monotonic()
        if now - self._reported_at > _PROGRESS_S:
            self._reported_at = now
            self._parent.send(Loaded(self._worker.name, device, self._loaded_bytes[device]))


class _ClientLeft(Exception):
    pass


class _Local:
    """ggml's connection, whose end is no loss of a worker."""

    def __init__(self, connection: socket.socket, requests: frames.Readable) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._requests = connection, requests

    def read(self, size: int) -> bytes:
        try:
            return frames.read(self._requests, size)
        except OSError:
            raise _ClientLeft from None

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # the next read will tell
            self._connection.sendall(data)


_last_caller: list[psutil.Process] = []


def accept_own(listener: socket.socket, parent_pid: int) -> socket.socket:
    """Any user can connect to a loopback port. Only the parent's other children are served."""
    while True:
        connection, address = listener.accept()
        ends = address, listener.getsockname()
        for process in _candidates(parent_pid):
            with contextlib.suppress(psutil.Error):
                if any((each.laddr, each.raddr) == ends for each in process.net_connections("tcp4")):
                    _last_caller[:] = [process]
                    return connection
        connection.close()


def _candidates(parent_pid: int) -> Iterator[psutil.Process]:
    yield from list(_last_caller)
    yield from psutil.Process(parent_pid).children(recursive=True)


def main(parent: Parent) -> NoReturn:
    route: Route = parent.receive()
    try:
        context = identity_in(client_folder()).as_client()
    except Error as error:
        parent.send(error)
        leave(1)
    lines = {worker.name: Line(worker, route, context, parent) for worker in route.workers}
    parent.send({name: f"127.0.0.1:{line.listener.getsockname()[1]}" for name, line in lines.items()})
    for line in lines.values():
        threading.Thread(target=line.guarded, args=(line.run,), daemon=True).start()
    while True:
        parent.receive()


if __name__ == "__main__":
    main(Parent())
