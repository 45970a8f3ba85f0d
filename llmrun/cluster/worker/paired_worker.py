"""A worker that serves the clients that it has paired with, several at once."""

import collections
import contextlib
import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from llmrun.cluster.pairing import discovery
from llmrun.cluster.pairing.identity import fingerprint_of
from llmrun.cluster.pairing.peers import Peer, checked_name
from llmrun.cluster.wire import messages
from llmrun.cluster.wire.weight_cache import WeightCache
from llmrun.cluster.worker.keep_awake import KeepAwake
from llmrun.cluster.worker.listener import Listener
from llmrun.cluster.worker.memory_budget import MemoryBudget
from llmrun.cluster.worker.session import Session
from llmrun.cluster.worker.state import WorkerState
from llmrun.config.units import MIB, size
from llmrun.errors import Error, WorkerError
from llmrun.system import sockets
from llmrun.system.machine import machine_id
from llmrun.system.sockets import split_endpoint

DEFAULT_PORT = 50060

_MOST_SESSIONS = 64
_AWAKE_S = 600  # after the last request
_QUIET_S = 3  # without a step, after which no reply seems to be under way


def listener_for(station: WorkerState, listen: str | None) -> socket.socket:
    """By default on every interface: at the port that it had before, or the first free one of a few."""
    if listen is not None:
        return _listening(*split_endpoint(listen, lowest_port=0))
    ports = range(DEFAULT_PORT, DEFAULT_PORT + 16)
    for port in sorted(ports, key=lambda port: ("0.0.0.0", port) != station.bound):
        with contextlib.suppress(Error):
            return _listening("0.0.0.0", port)
    return _listening("0.0.0.0", DEFAULT_PORT)


def _listening(host: str, port: int) -> socket.socket:
    return sockets.listen(sockets.bind(host, port, socket.AF_INET))


class PairedWorker:
    def __init__(
        self, station: WorkerState, lender: MemoryBudget, cache_bytes: int, say: Callable[[str], None]
    ) -> None:
        self._station, self._lender, self._say = station, lender, say
        self._cache = WeightCache(station.cache_folder, cache_bytes)
        self._sessions: dict[tuple[str, str], Session] = {}  # by the client's certificate and its name for it
        self._is_leaving = False

    def run(self, listener: socket.socket) -> NoReturn:
        """Until interrupted."""
        gate, awake, shown, before = Listener(listener, self._station, self._serve), KeepAwake(), "", ""
        with self._advertised(listener.getsockname()):
            while True:
                time.sleep(messages.BEAT_S)
                gate.cut_off_dawdlers()
                sessions = list(self._sessions.values())
                for session in sessions:
                    if not self._station.clients.has(session.client.fingerprint):
                        session.end("the pairing was withdrawn")
                awake.set(time.monotonic() - self._active_at < _AWAKE_S)
                holding = "; ".join(filter(None, map(self._holding, sessions)))
                if shown != holding == before:  # once it has settled
                    self._say(f"Holding {holding or 'nothing'}.")
                    shown = holding
                before = holding

    def drain(self, seconds: float) -> None:
        """Takes no new load, lets replies that are under way finish, and tells its clients that it goes."""
        self._is_leaving, deadline = True, time.monotonic() + seconds
        self._say(f"Stopping. Replies that are under way may take {seconds:g} seconds to finish.")
        while time.monotonic() < min(deadline, self._active_at + _QUIET_S):
            time.sleep(0.1)
        for session in list(self._sessions.values()):
            session.end("it was stopped")

    @property
    def _active_at(self) -> float:
        return max((each.active_at for each in list(self._sessions.values())), default=-math.inf)

    @contextlib.contextmanager
    def _advertised(self, bound: tuple[str, int]) -> Iterator[None]:
        station, lender, stop = self._station, self._lender, threading.Event()
        devices = [(lender.describe(index), each.total_bytes) for index, each in enumerate(lender.devices)]
        arguments = station.pin, bound, station.name, messages.build(), devices, stop
        (thread := threading.Thread(target=discovery.advertise, args=arguments, daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join(1)

    def _holding(self, session: Session) -> str:
        held = ((each.name, session.loan.held_bytes(index)) for index, each in enumerate(self._lender.devices))
        parts = ", ".join(f"{size(count)} of {name}" for name, count in held if count)
        return f"{session.purpose} for {session.client.name} ({parts})" if session.loan.held_bytes() > MIB else ""

    def _serve(self, connection: ssl.SSLSocket, client: Peer | None, request: messages.Message) -> None:
        op = request.get("op")
        if not client:
            if op != "pair":
                raise WorkerError("serves paired clients only")
            self._pair(connection, request)
            return
        key = client.certificate, str(request.get("session"))
        if self._is_leaving and op in ("describe", "hold"):
            raise WorkerError("is being stopped")
        if op == "describe":
            self._describe(connection, client, request)
        elif op == "hold":
            self._hold(
                connection, key, Session(client, messages.text(request.get("purpose")), self._lender, self._cache)
            )
        elif op == "rpc" and (session := self._sessions.get(key)):
            session.relay(connection)
        elif op == "unpair":
            self._station.clients.remove(client)
            self._say(f"{client.name} has withdrawn its pairing.")
            messages.send(connection)
        else:
            raise WorkerError("has no such session, or knows no such request")

    def _pair(self, connection: ssl.SSLSocket, request: messages.Message) -> None:
        try:
            client = Peer(checked_name(request["name"]), request["certificate"])
            fingerprint_of(client.certificate)
        except (KeyError, ValueError, TypeError, AttributeError):
            raise WorkerError("The worker can't read that request. Run the same llmrun on both machines.") from None
        if not self._station.redeem(str(request.get("secret"))):
            raise WorkerError(
                "That code has been used, has expired or was replaced. For a new one, run `llmrun pair` with no code "
                "on the worker's machine."
            )
        name = self._station.clients.add(client).name
        self._say(f"Paired with {name}, at {connection.getpeername()[0]}. `llmrun unpair {name}` undoes that.")
        messages.send(connection, name=self._station.name)

    def _describe(self, connection: ssl.SSLSocket, client: Peer, request: messages.Message) -> None:
        messages.send(connection)  # for the client to time
        for ended in request["ended"] if isinstance(request.get("ended"), list) else ():
            if session := self._sessions.get((client.certificate, str(ended))):
                session.end()
        try:
            stock = self._lender.stock(bool(request.get("briefly")))
        except Error as error:
            raise WorkerError(f"can't use its devices. {error}".rstrip(".")) from None
        devices = [
            {
                "description": self._lender.describe(index),
                "is_cpu": device.is_processor,
                "free_bytes": device.free_bytes,
                "total_bytes": device.total_bytes,
                "lendable_bytes": lendable_bytes,
            }
            for index, (device, lendable_bytes) in enumerate(stock)
        ]
        messages.send(connection, machine=machine_id(), devices=devices, holders=self._holders())

    def _holders(self) -> list[messages.Message]:
        """Returns each client that holds memory, with its bytes over all of its sessions, largest first."""
        held_bytes = collections.Counter[str]()
        for session in list(self._sessions.values()):
            held_bytes[session.client.name] += session.loan.held_bytes()
        return [{"name": name, "held_bytes": count} for name, count in held_bytes.most_common() if count]

    def _hold(self, connection: ssl.SSLSocket, key: tuple[str, str], session: Session) -> None:
        if len(self._sessions) >= _MOST_SESSIONS or self._sessions.setdefault(key, session) is not session:
            raise WorkerError(f"it serves {_MOST_SESSIONS} loads at most, and each once")
        try:
            messages.send(connection)
            session.hold(connection)
        finally:
            del self._sessions[key]
            if session.cause:
                self._say(f"Dropped {session.purpose} for {session.client.name}: {session.cause.rstrip('.')}.")
