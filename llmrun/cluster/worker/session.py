"""This module is the worker's end of the tunnel. It relays one client's load to a ggml process of its own.

ggml's server takes one client at a time, and aborts on bad input. With a process for each load, several clients and
models share a worker, and a crash ends only one of them.
"""

import contextlib
import socket
import ssl
import struct
import threading
import time
from dataclasses import replace
from typing import NoReturn

import psutil

from llmrun.cluster.pairing.peers import Peer
from llmrun.cluster.wire import messages, top_logits, weight_dedup
from llmrun.cluster.wire.weight_cache import WeightCache
from llmrun.cluster.worker.local_models import LocalModels
from llmrun.cluster.worker.memory_budget import MemoryBudget, SessionMemory
from llmrun.errors import HandOverError, WorkerError
from llmrun.rpc import frames
from llmrun.rpc.protocol import Command
from llmrun.system.child_process import Child

CLIENT_SILENCE_S = 30.0  # A client that is silent for this long loses its session, and so its memory.
FEATURES = (messages.TOP_LOGITS, messages.FILES_AND_ZLIB)

# Only these reach ggml. `Command` leaves out those that link workers directly, which would go round the tunnel.
_ALLOWED = frozenset(Command) - {Command.HELLO, Command.SET_TENSOR_HASH}
_LOGITS_COMMANDS = frozenset(top_logits.Command)
_START_DEADLINE_S = 120.0
_HAND_OVER_S = 2.0
_MAX_UNSENT_BYTES = 2**18
_NULL_BUFFER = frames.BUFFER.pack(0, 0)  # ggml's own answer to an allocation that fails


class Session:
    """Owns one load's ggml process and memory, from the client's `hold` until `end`.

    The thread of the heartbeat connection calls `hold`, and that of the RPC connection calls `relay`. The session ends
    when either returns. Any thread may call `end`.
    """

    def __init__(self, client: Peer, purpose: str, budget: MemoryBudget, cache: WeightCache) -> None:
        self.client = client
        self.purpose = purpose  # such as the model's name, for the worker to print
        self.memory = SessionMemory()
        self.active_at = time.monotonic()  # when a request was last passed to ggml
        self.cause = ""  # why it ended, or empty if the client just left
        self._budget = budget
        self._cache = cache
        self._ended = threading.Event()
        self._should_end = threading.Event()  # is set by `end` and by `hand_over`
        self._hand_over: HandOverError | None = None
        self._end_lock = threading.RLock()  # keeps a process from starting while the session ends
        self._has_relay = threading.Lock()  # is taken by the first RPC connection, and never released
        self._connections: list[socket.socket] = []
        self._child: Child | None = None

    def hold(self, heartbeats: ssl.SSLSocket) -> None:
        """Exchanges heartbeats until the session ends, and then tells the client why. A silent client ends it."""
        heartbeats.settimeout(messages.HEARTBEAT_S)
        heard_at = time.monotonic()
        try:
            while not self._should_end.wait(messages.HEARTBEAT_S):
                self._check_process()
                messages.send(heartbeats)
                with contextlib.suppress(TimeoutError):
                    messages.receive(heartbeats)
                    heard_at = time.monotonic()
                # Requests count too, since heartbeats are delayed on a link that a load fills.
                if time.monotonic() - max(heard_at, self.active_at) > CLIENT_SILENCE_S:
                    self.end(f"{self.client.name} has been silent for {CLIENT_SILENCE_S:g} seconds")
            if self._hand_over:
                messages.send_refusal(heartbeats, self._hand_over)
                self._ended.wait(_HAND_OVER_S)  # The client ends its RPC, and so never sees that break.
            elif self.cause:
                messages.send(heartbeats, error=self.cause)
        finally:
            self.end()

    def hand_over(self, cause: str) -> None:
        """Tells the client to go on without this session, which then ends. It returns at once."""
        self._hand_over = HandOverError(cause)
        self._should_end.set()

    def wait_until_handed_over(self) -> None:
        """Returns when the session's memory is free, however its client behaves."""
        self._ended.wait(messages.HEARTBEAT_S + _HAND_OVER_S)
        self.end()

    def relay(self, remote: ssl.SSLSocket) -> None:
        """Starts the ggml process, and passes RPC between it and the client until the session ends."""
        if not self._has_relay.acquire(blocking=False):
            raise WorkerError("has that session in use")
        messages.send(remote, features=FEATURES)
        remote.settimeout(None)
        try:
            with socket.socket() as ggml, remote.makefile("rb", frames.READ_BUFFER_BYTES) as incoming:
                self._start_ggml(ggml, remote)
                with ggml.makefile("rb", frames.READ_BUFFER_BYTES) as answers:
                    ggml.sendall(frames.hello())  # The client's own HELLO is answered by its relay.
                    frames.read_answer(answers)
                    requests = weight_dedup.Receiver(incoming, remote.sendall, self._cache, LocalModels().find)
                    self._relay_requests(requests, ggml, answers, remote)
        except WorkerError as error:
            self.end(str(error))
        except (OSError, struct.error, LookupError, ValueError):
            self._ended.wait(0.05)  # A process's sockets close just before it is seen to have ended.
            self._check_process()
        finally:
            self.end()

    def end(self, cause: str = "") -> None:
        """Ends the session, whose memory is free when this returns. Only the first call's cause is kept."""
        with self._end_lock:
            if not self._ended.is_set():
                self.cause = str(self._hand_over or cause)
                self._ended.set()
                self._should_end.set()
                for connection in self._connections:
                    messages.interrupt(connection)
            if self._child:
                self._child.stop()
            self._budget.release(self.memory)

    def _check_process(self) -> None:
        """Ends the session if its ggml process is frozen or dead."""
        child = self._child
        if not child or self._ended.is_set():
            return
        try:
            status = psutil.Process(child.pid).status()
        except psutil.NoSuchProcess:
            status = psutil.STATUS_ZOMBIE
        if status == psutil.STATUS_STOPPED:
            self.end("its ggml process is frozen")
        elif status == psutil.STATUS_ZOMBIE:
            self.end(f"its ggml process {child.cause_of_death()}")

    def _start_ggml(self, ggml: socket.socket, remote: socket.socket) -> None:
        """Starts the process, and connects the socket `ggml` to it."""
        ggml.bind(("127.0.0.1", 0))  # The process is told this port, and serves no connection from another.
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            host, port = placeholder.getsockname()
        with self._end_lock:
            if self._ended.is_set():
                raise ConnectionError
            self._connections += [ggml, remote]
            child = Child("llmrun.cluster.worker.rpc_server")
            self._child = child
        self.memory.pid = child.pid
        config = replace(self._budget.rpc_config, address=f"{host}:{port}", only_port=ggml.getsockname()[1])
        child.send((config,))
        kind, value = next(child.messages(), ("end", None))
        if kind != "progress":  # A process that has started well announces its devices as progress.
            raise WorkerError(str(value or f"its ggml process {child.cause_of_death()}"))
        # ggml doesn't say when it listens, and a trial connection would make the process exit.
        deadline = time.monotonic() + _START_DEADLINE_S
        while not _is_listening(child.pid, (host, port)):
            if self._ended.wait(0.005) or time.monotonic() > deadline:
                raise WorkerError("its ggml process did not start to listen")
        ggml.connect((host, port))
        ggml.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _relay_requests(
        self, requests: frames.Readable, ggml: socket.socket, answers: frames.Readable, remote: socket.socket
    ) -> NoReturn:
        """Passes the allowed requests to ggml and its answers back. Small deferrable requests share one write."""
        unsent = bytearray()
        kept_rows = top_logits.KeptRows()
        while True:
            command, size_bytes = frames.read_head(requests)
            if command in _LOGITS_COMMANDS and size_bytes <= top_logits.MAX_REQUEST_BYTES:
                body = requests.read(size_bytes)
                if command == top_logits.Command.ROW:
                    remote.sendall(frames.answer(kept_rows.answer_row(body)))
                    continue
                unsent += frames.request(Command.GET_TENSOR, kept_rows.get_tensor_body(body))
                self._flush(unsent, ggml)
                remote.sendall(frames.answer(kept_rows.answer_read(body, frames.read_answer(answers))))
                continue
            if command not in _ALLOWED:
                raise WorkerError(f"RPC command {command} may not pass the tunnel")
            body_start = requests.read(min(size_bytes, frames.TENSOR_HEAD_BYTES))
            if own_answer := self._intercept(command, body_start):
                remote.sendall(frames.answer(own_answer))
                continue
            unsent += frames.HEAD.pack(command, size_bytes) + body_start
            for piece in frames.pieces(requests, size_bytes - len(body_start)):
                unsent += piece
                if len(unsent) > _MAX_UNSENT_BYTES:
                    self._flush(unsent, ggml)
            if command not in frames.DEFERRABLE or len(unsent) > _MAX_UNSENT_BYTES:
                self._flush(unsent, ggml)
            if command in frames.ANSWERED:
                answer = _pass_answer(answers, remote)
                if command == Command.ALLOC_BUFFER:
                    address, _ = frames.BUFFER.unpack(answer)
                    self._budget.commit(self.memory, address)

    def _flush(self, unsent: bytearray, ggml: socket.socket) -> None:
        ggml.sendall(unsent)
        unsent.clear()
        self.active_at = time.monotonic()

    def _intercept(self, command: int, body: bytes) -> bytes | None:
        """Counts allocations against the budget. Returns the answer to a request that is not to reach ggml."""
        if command == Command.ALLOC_BUFFER:
            index, size_bytes = frames.ALLOCATION.unpack(body)
            if not self._budget.reserve(self.memory, index, size_bytes):
                return _NULL_BUFFER
        elif command == Command.FREE_BUFFER:
            (address,) = frames.ADDRESS.unpack(body)
            self._budget.free(self.memory, address)
        elif command == Command.GET_DEVICE_MEMORY:
            (index,) = frames.DEVICE_INDEX.unpack(body)
            devices = [each.device for each in self._budget.measure(skip_gpus=True)]
            if index < len(devices) and devices[index].is_processor:  # ggml calls all of a CPU's memory free.
                return frames.DEVICE_MEMORY.pack(devices[index].free_bytes, devices[index].total_bytes)
        return None


def _pass_answer(answers: frames.Readable, remote: socket.socket) -> bytes:
    """Copies one of ggml's answers to the client, and returns the first piece of its body."""
    size_bytes = frames.read_length(answers)
    pieces = frames.pieces(answers, size_bytes)
    first = next(pieces, b"")
    remote.sendall(frames.LENGTH.pack(size_bytes) + first)
    for piece in pieces:
        remote.sendall(piece)
    return first


def _is_listening(pid: int, address: tuple[str, int]) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(each.laddr == address for each in psutil.Process(pid).net_connections("tcp4"))
    return False
