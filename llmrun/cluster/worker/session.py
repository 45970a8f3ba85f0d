"""The worker's end of the tunnel: one client's load, relayed to a ggml process of its own."""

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
from llmrun.cluster.wire import frames, messages
from llmrun.cluster.wire.weight_cache import WeightCache
from llmrun.cluster.wire.weight_dedup import Receiver
from llmrun.cluster.worker.memory_budget import MemoryBudget, SessionMemory
from llmrun.errors import WorkerError
from llmrun.rpc.protocol import CAPABILITY_BYTES, Command
from llmrun.system.child_process import Child

CLIENT_SILENCE_S = 30.0  # after which its memory is freed

_START_DEADLINE_S = 120.0
_HELD_BYTES = 2**18


class Session:
    def __init__(self, client: Peer, purpose: str, lender: MemoryBudget, cache: WeightCache) -> None:
        self.client, self.purpose, self._lender, self._cache = client, purpose, lender, cache
        self.active_at, self.cause = time.monotonic(), ""
        self._ended, self._ending, self._has_relay = threading.Event(), threading.RLock(), threading.Lock()
        self._connections: list[socket.socket] = []
        self._child: Child | None = None
        self.loan = SessionMemory()

    def hold(self, beats: ssl.SSLSocket) -> None:
        """The session lasts as long as the client answers its heartbeats."""
        beats.settimeout(messages.BEAT_S)
        heard_at = time.monotonic()
        try:
            while not self._ended.wait(messages.BEAT_S):
                self._check_process()
                messages.send(beats)
                with contextlib.suppress(TimeoutError):
                    messages.receive(beats)
                    heard_at = time.monotonic()
                if time.monotonic() - max(heard_at, self.active_at) > CLIENT_SILENCE_S:
                    self.end(f"{self.client.name} has been silent for {CLIENT_SILENCE_S:g} seconds")
            if self.cause:
                messages.send(beats, error=self.cause)
        finally:
            self.end()

    def relay(self, remote: ssl.SSLSocket) -> None:
        if not self._has_relay.acquire(blocking=False):
            raise WorkerError("has that session in use")
        messages.send(remote)
        remote.settimeout(None)
        try:
            with socket.socket() as ggml, remote.makefile("rb", 2**16) as parcels:
                self._start(ggml, remote)
                with ggml.makefile("rb", 2**16) as answers:
                    self._greet(ggml, answers)
                    self._relay(Receiver(parcels, remote.sendall, self._cache), ggml, answers, remote)
        except WorkerError as error:
            self.end(str(error))
        except (OSError, struct.error):
            self._ended.wait(0.05)  # a process's sockets close just before it is seen to have ended
            self._check_process()
        finally:
            self.end()

    def end(self, cause: str = "") -> None:
        """Its memory is free when this returns."""
        with self._ending:
            if not self._ended.is_set():
                self.cause = cause
                self._ended.set()
                for connection in self._connections:
                    messages.interrupt(connection)
            if self._child:
                self._child.stop()
            self._lender.end(self.loan)

    def _check_process(self) -> None:
        if (child := self._child) and not self._ended.is_set():
            with contextlib.suppress(psutil.NoSuchProcess):
                if (status := psutil.Process(child.pid).status()) == psutil.STATUS_STOPPED:
                    self.end("its ggml process is frozen")
                if status != psutil.STATUS_ZOMBIE:
                    return
            self.end(f"its ggml process {child.cause_of_death()}")

    def _start(self, ggml: socket.socket, remote: socket.socket) -> None:
        ggml.bind(("127.0.0.1", 0))
        with socket.create_server(("127.0.0.1", 0)) as trial:
            address = trial.getsockname()
        with self._ending:
            if self._ended.is_set():
                raise ConnectionError
            self._connections += [ggml, remote]
            self._child = child = Child("llmrun.cluster.worker.rpc_server")
        self.loan.pid = child.pid
        offer = replace(self._lender.offer, address=f"{address[0]}:{address[1]}", only_port=ggml.getsockname()[1])
        child.send((offer,))
        kind, value = next(child.messages(), ("end", None))
        if kind != "progress":
            raise WorkerError(str(value or f"its ggml process {child.cause_of_death()}"))
        deadline = time.monotonic() + _START_DEADLINE_S
        while not _is_listening(child.pid, address):  # ggml doesn't say when, and would take a knock for an intruder
            if self._ended.wait(0.005) or time.monotonic() > deadline:
                raise WorkerError("its ggml process did not start to listen")
        ggml.connect(address)
        ggml.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _greet(self, ggml: socket.socket, answers: frames.Readable) -> None:
        ggml.sendall(frames.HEAD.pack(Command.HELLO, CAPABILITY_BYTES) + bytes(CAPABILITY_BYTES))
        frames.pass_answer(answers, len)

    def _relay(
        self, requests: Receiver, ggml: socket.socket, answers: frames.Readable, remote: socket.socket
    ) -> NoReturn:
        held = bytearray()
        while True:
            command, size = frames.HEAD.unpack(head := requests.read(frames.HEAD.size))
            if command not in frames.ALLOWED:
                raise WorkerError(f"RPC command {command} may not pass the tunnel")
            start = requests.read(min(size, frames.TENSOR_HEAD_BYTES))
            if own_answer := self._account(command, start):
                remote.sendall(frames.answer(own_answer))
                continue
            held += head + start
            for piece in frames.pieces(requests, size - len(start)):
                held += piece
                if len(held) > _HELD_BYTES:
                    self._flush(held, ggml)
            if command not in frames.UNHURRIED or len(held) > _HELD_BYTES:
                self._flush(held, ggml)
            if command in frames.ANSWERED:
                answer = frames.pass_answer(answers, remote.sendall)
                if command == Command.ALLOC_BUFFER:
                    self._lender.settle(self.loan, frames.BUFFER.unpack(answer)[0])

    def _flush(self, held: bytearray, ggml: socket.socket) -> None:
        ggml.sendall(held)
        held.clear()
        self.active_at = time.monotonic()

    def _account(self, command: int, request: bytes) -> bytes | None:
        """The answer, where ggml isn't to be asked."""
        if command == Command.ALLOC_BUFFER:
            return None if self._lender.reserve(self.loan, *frames.ALLOCATION.unpack(request)) else bytes(16)
        if command == Command.FREE_BUFFER:
            self.loan.buffers.pop(frames.LENGTH.unpack(request)[0], None)
        if command == Command.GET_DEVICE_MEMORY:  # ggml calls all of a CPU's memory free
            (index,), stock = struct.unpack("<I", request), self._lender.stock(briefly=True)
            if index < len(stock) and (device := stock[index][0]).is_processor:
                return struct.pack("<QQ", device.free_bytes, device.total_bytes)
        return None


def _is_listening(pid: int, address: tuple[str, int]) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(each.laddr == address for each in psutil.Process(pid).net_connections("tcp4"))
    return False
