"""This module is the client's end of the tunnel: a child process that relays ggml's RPC from loopback to TLS.

ggml connects to a worker again and again, and all of that is one session to the worker. The process exits as soon as
it loses any worker, since llama.cpp has no timeouts and would wait for ever.
"""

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
from llmrun.cluster.client.tunnel import Loaded, TunnelConfig, WorkerLost
from llmrun.cluster.pairing.identity import identity_in
from llmrun.cluster.pairing.peers import client_folder
from llmrun.cluster.wire import frames, messages
from llmrun.cluster.wire.weight_dedup import Sender
from llmrun.errors import Error, WorkerError
from llmrun.rpc.protocol import BARE_HELLO, Command
from llmrun.system.child_process import Parent, leave
from llmrun.types.workers import Worker

SILENCE_S = 8.0  # A worker that is silent for this long is lost. Its heartbeats don't wait for what it computes.

_MIN_CACHED_BYTES = 256  # A smaller piece of weights is sent as it is.
_PROGRESS_INTERVAL_S = 0.1


class WorkerRelay:
    """Owns the loopback port of one worker, and the two TLS connections that are opened at its first use.

    `start` starts the thread that relays RPC. That starts a second, which answers heartbeats.
    """

    def __init__(self, worker: Worker, config: TunnelConfig, context: ssl.SSLContext, parent: Parent) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self._worker = worker
        self._config = config
        self._context = context
        self._parent = parent
        self._is_loading = config.has_weights
        self._device_of_buffer: dict[int, int] = {}  # the device's index, by the buffer's address
        self._loaded_bytes = collections.Counter[int]()  # by the device's index
        self._reported_at = 0.0
        self._active_at = 0.0  # when weights or an answer last passed

    def start(self) -> None:
        self._start_thread(self._run)

    def _start_thread(self, function: Callable[[], NoReturn]) -> None:
        threading.Thread(target=self._exit_on_failure, args=(function,), daemon=True).start()

    def _exit_on_failure(self, function: Callable[[], NoReturn]) -> NoReturn:
        """Runs the function until it raises, and then tells the parent why the worker is lost and ends the process."""
        try:
            function()
        except WorkerError as error:
            cause = str(error).rstrip(".")
        except Exception as error:
            time.sleep(0.1)  # The heartbeat connection may yet bring the worker's own, better reason.
            cause = connect.cause_of(error)
        self._parent.send(WorkerLost(self._worker.name, cause))
        leave()

    def _run(self) -> NoReturn:
        """Opens the session when ggml first connects, and relays each of ggml's connections in turn."""
        local = _accept_sibling(self.listener, self._config.parent_pid)
        heartbeats = self._open("hold", purpose=self._config.purpose)
        self._start_thread(lambda: self._answer_heartbeats(heartbeats))
        remote = self._open("rpc")
        remote.settimeout(None)
        answers = remote.makefile("rb", frames.READ_BUFFER_BYTES)
        sender = Sender(remote.sendall, answers)
        while True:
            with local, local.makefile("rb", frames.READ_BUFFER_BYTES) as requests, contextlib.suppress(_GgmlClosed):
                self._relay(_GgmlConnection(local, requests), sender, answers)
            local = _accept_sibling(self.listener, self._config.parent_pid)

    def _open(self, op: str, **fields: object) -> ssl.SSLSocket:
        """Returns a new connection of this session, once the worker has accepted its `op`."""
        paired = self._worker.paired
        assert paired
        connection = connect.connect(paired.endpoint, paired.fingerprint, self._context, SILENCE_S)
        messages.receive(connection)  # This names the worker's build, which the probe has checked.
        messages.send(connection, op=op, session=self._config.session_id, **fields)
        messages.receive(connection)  # This raises if the worker refuses.
        return connection

    def _answer_heartbeats(self, heartbeats: ssl.SSLSocket) -> NoReturn:
        """Answers the worker's heartbeats. Raises WorkerError when it ends the session or falls silent."""
        heartbeats.settimeout(messages.HEARTBEAT_S)
        missed = 0  # They are counted, not timed, so that this machine's own sleep is not held against the worker.
        while missed * messages.HEARTBEAT_S < SILENCE_S:
            try:
                messages.receive(heartbeats)
                messages.send(heartbeats)
                missed = 0
            except TimeoutError:
                # Traffic counts as a sign of life, since heartbeats are delayed on a link that a load fills.
                has_traffic = time.monotonic() - self._active_at < messages.HEARTBEAT_S
                missed = 0 if has_traffic else missed + 1
        raise WorkerError(f"it has been silent for {SILENCE_S:g} seconds, so it is asleep, frozen or cut off")

    def _relay(self, ggml: "_GgmlConnection", sender: Sender, answers: frames.Readable) -> NoReturn:
        """Passes requests on and answers back, until ggml closes its connection."""
        while True:
            head = ggml.read(frames.HEAD.size)
            command, size_bytes = frames.HEAD.unpack(head)
            body_start = ggml.read(min(size_bytes, frames.TENSOR_HEAD_BYTES))
            if command == Command.HELLO:  # ggml opens each connection with one, and a session takes no second.
                ggml.send(frames.answer(BARE_HELLO))
                continue
            sender.write(head + body_start)
            is_weights = self._is_loading and command == Command.SET_TENSOR
            for piece in frames.pieces(ggml, size_bytes - len(body_start)):
                sender.write(piece, is_weights=is_weights and len(piece) >= _MIN_CACHED_BYTES)
                if is_weights:
                    self._report_progress(body_start, len(piece))
            if command in frames.DEFERRABLE:
                continue
            sender.flush()
            if command in frames.ANSWERED:
                answer = frames.pass_answer(answers, ggml.send)
                self._active_at = time.monotonic()
                if command == Command.ALLOC_BUFFER:
                    device, _ = frames.ALLOCATION.unpack(body_start)
                    address, _ = frames.BUFFER.unpack(answer)
                    self._device_of_buffer[address] = device
            elif command == Command.GRAPH_COMPUTE:
                # From here on, tensors follow from what people write, and must not reach the worker's disk.
                self._is_loading = False

    def _report_progress(self, tensor_head: bytes, size_bytes: int) -> None:
        """Counts a piece of weights for its tensor's device, and tells the parent if a report is due."""
        (address,) = frames.TENSOR_BUFFER.unpack_from(tensor_head)
        device = self._device_of_buffer.get(address, 0)
        self._loaded_bytes[device] += size_bytes
        now = time.monotonic()
        self._active_at = now
        if now - self._reported_at > _PROGRESS_INTERVAL_S:
            self._reported_at = now
            self._parent.send(Loaded(self._worker.name, device, self._loaded_bytes[device]))


class _GgmlClosed(Exception):
    """ggml has closed its loopback connection, and may open another."""


class _GgmlConnection:
    """Wraps ggml's loopback connection, so that its end is not taken for the loss of a worker."""

    def __init__(self, connection: socket.socket, requests: frames.Readable) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._requests = requests

    def read(self, size_bytes: int) -> bytes:
        try:
            return frames.read(self._requests, size_bytes)
        except OSError:
            raise _GgmlClosed from None

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The next read will fail too.
            self._connection.sendall(data)


# The process that connected last is checked first, since listing the parent's children is slow.
_last_sibling: psutil.Process | None = None


def _accept_sibling(listener: socket.socket, parent_pid: int) -> socket.socket:
    """Returns the next connection from one of the parent's children. Any user can connect to a loopback port."""
    global _last_sibling
    while True:
        connection, address = listener.accept()
        ends = (address, listener.getsockname())
        for process in _siblings(parent_pid):
            with contextlib.suppress(psutil.Error):
                if any((each.laddr, each.raddr) == ends for each in process.net_connections("tcp4")):
                    _last_sibling = process
                    return connection
        connection.close()


def _siblings(parent_pid: int) -> Iterator[psutil.Process]:
    if _last_sibling:
        yield _last_sibling
    yield from psutil.Process(parent_pid).children(recursive=True)


def main(parent: Parent) -> NoReturn:
    """Sends the parent a loopback address for each worker, and relays until a worker is lost or the parent leaves."""
    config: TunnelConfig = parent.receive()
    try:
        context = identity_in(client_folder()).as_client()
    except Error as error:
        parent.send(error)
        leave(1)
    relays = {worker.name: WorkerRelay(worker, config, context, parent) for worker in config.workers}
    parent.send({name: f"127.0.0.1:{relay.listener.getsockname()[1]}" for name, relay in relays.items()})
    for relay in relays.values():
        relay.start()
    while True:
        parent.receive()  # Nothing more comes, so this only keeps the main thread alive.


if __name__ == "__main__":
    main(Parent())
