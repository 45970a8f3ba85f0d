"""This module runs a worker that serves the clients that it has paired with, several at once.

The `op` of a connection's first message says what it is for:

    pair      registers the client's certificate, for a pairing code's secret. It alone is open to strangers.
    describe  returns the devices, their free memory, and the clients that hold it.
    hold      opens a session, which lasts while heartbeats pass on this connection.
    rpc       carries that session's RPC.
    unpair    withdraws the pairing.

A connection with the worker's own certificate is its owner's, and `owner_controls.py` answers that.
"""

import collections
import contextlib
import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from llmrun.cluster.pairing import discovery
from llmrun.cluster.pairing.identity import fingerprint_of
from llmrun.cluster.pairing.peers import Peer, checked_name
from llmrun.cluster.wire import messages
from llmrun.cluster.wire.weight_cache import WeightCache
from llmrun.cluster.worker.keep_awake import KeepAwake
from llmrun.cluster.worker.listener import Listener
from llmrun.cluster.worker.memory_budget import MemoryBudget
from llmrun.cluster.worker.owner_controls import OwnerControls
from llmrun.cluster.worker.session import FEATURES, Session
from llmrun.cluster.worker.state import WorkerState
from llmrun.config.units import MIB, by_device
from llmrun.errors import Error, WorkerError
from llmrun.system import sockets
from llmrun.system.machine import machine_id
from llmrun.system.sockets import split_endpoint
from llmrun.toolchain.installation import this_installation

DEFAULT_PORT = 50060

_PORTS_TO_TRY = 16
_MAX_SESSIONS = 64
_AWAKE_S = 600  # The machine is kept from idle sleep for this long after the last request.
_QUIET_S = 3  # After this long without a request, `drain` takes it that no reply is under way.


def listener_for(state: WorkerState, listen: str | None) -> socket.socket:
    """Returns a socket that listens at `listen`, or else on every interface.

    The default port is the one that this worker had before, where its clients look first, or the first free one.
    """
    if listen is not None:
        return _listen(*split_endpoint(listen, lowest_port=0))
    previous = state.bound
    ports = range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TO_TRY)
    for port in sorted(ports, key=lambda port: ("0.0.0.0", port) != previous):
        with contextlib.suppress(Error):
            return _listen("0.0.0.0", port)
    return _listen("0.0.0.0", DEFAULT_PORT)  # All are taken, so this raises the error for the default one.


def _listen(host: str, port: int) -> socket.socket:
    return sockets.listen(sockets.bind(host, port, socket.AF_INET))


class _SessionKey(NamedTuple):
    """Clients choose their sessions' ids, so the certificate keeps one client from reaching another's session."""

    certificate: str
    session_id: str


class PairedWorker:
    """Owns a worker's sessions and its weight cache.

    The main thread calls `run` and then `drain`. Each connection is served on a thread of its own, and the one that
    serves `hold` adds and removes its session. So every other thread iterates over a copy of the sessions.
    """

    def __init__(self, state: WorkerState, budget: MemoryBudget, cache_bytes: int, say: Callable[[str], None]) -> None:
        self._state = state
        self._budget = budget
        self._say = say
        self._cache = WeightCache(state.cache_folder, cache_bytes)
        self._sessions: dict[_SessionKey, Session] = {}
        self._controls = OwnerControls(budget, self._cache, lambda: list(self._sessions.values()), say)
        self._is_draining = False
        self._installation = this_installation(budget.commit_of_build)

    def run(self, listening_socket: socket.socket) -> NoReturn:
        """Serves clients until it is interrupted, and prints what it holds whenever that changes."""
        listener = Listener(listening_socket, self._state, self._serve)
        keep_awake = KeepAwake()
        shown = ""
        previous = ""
        with self._advertised(listening_socket.getsockname()):
            while True:
                time.sleep(messages.HEARTBEAT_S)
                listener.drop_overdue()
                self._controls.end_pause_if_due()
                sessions = list(self._sessions.values())
                for session in sessions:
                    if not self._state.clients.has(session.client.fingerprint):
                        session.end("the pairing was withdrawn")
                keep_awake.set(time.monotonic() - self._active_at < _AWAKE_S)
                holding = "; ".join(filter(None, map(self._holding, sessions)))
                has_settled = holding == previous  # It changes all through a load.
                if has_settled and holding != shown:
                    self._say(f"Holding {holding or 'nothing'}.")
                    shown = holding
                previous = holding

    def drain(self, seconds: float) -> None:
        """Takes no new load, lets replies that are under way finish, and then tells its clients that it has stopped."""
        self._is_draining = True
        deadline = time.monotonic() + seconds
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
        devices = [(self._budget.describe(index), each.total_bytes) for index, each in enumerate(self._budget.devices)]
        stop = threading.Event()
        arguments = (self._state.pin, bound, self._state.name, messages.build(), devices, stop)
        thread = threading.Thread(target=discovery.advertise, args=arguments, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(1)

    def _holding(self, session: Session) -> str:
        """Returns what a session holds, in words, or nothing if that is too little to mention."""
        if session.memory.held_bytes() <= MIB:
            return ""
        return f"{session.purpose} for {session.client.name} ({by_device(self._controls.held_by_device(session))})"

    def _serve(self, connection: ssl.SSLSocket, client: Peer | None, request: messages.Message) -> None:
        """Answers one connection. The text of a refusal is made to fit the client's sentence about this worker."""
        op = request.get("op")
        if not client:
            if op != "pair":
                raise WorkerError("serves paired clients only")
            self._pair(connection, request)
            return
        if client == self._state.owner:
            messages.send(connection, **self._controls.answer(request))
            return
        if self._is_draining and op in ("describe", "hold"):
            raise WorkerError("is being stopped")
        key = _SessionKey(client.certificate, str(request.get("session")))
        session = self._sessions.get(key)
        if op == "describe":
            self._describe(connection, client, request)
        elif op == "hold":
            purpose = messages.text(request.get("purpose"))
            self._hold(connection, key, Session(client, purpose, self._budget, self._cache))
        elif op == "rpc" and session:
            session.relay(connection)
        elif op == "unpair":
            self._state.clients.remove(client)
            self._say(f"{client.name} has withdrawn its pairing.")
            messages.send(connection)
        else:
            raise WorkerError("has no such session, or knows no such request")

    def _pair(self, connection: ssl.SSLSocket, request: messages.Message) -> None:
        """Stores a stranger's certificate as a client's, if it has the secret of the open code."""
        try:
            client = Peer(checked_name(request["name"]), request["certificate"])
            fingerprint_of(client.certificate)  # It is checked first, so that a bad one doesn't use up the code.
        except (KeyError, ValueError, TypeError, AttributeError):
            raise WorkerError("The worker can't read that request. Run the same llmrun on both machines.") from None
        if not self._state.redeem(str(request.get("secret"))):
            raise WorkerError(
                "That code has been used, has expired or was replaced. For a new one, run `llmrun pair` with no code "
                "on the worker's machine."
            )
        name = self._state.clients.add(client).name
        # Whoever sees a code can use it, so the worker's owner is told of each pairing.
        self._say(f"Paired with {name}, at {connection.getpeername()[0]}. `llmrun unpair {name}` undoes that.")
        messages.send(connection, name=self._state.name)

    def _describe(self, connection: ssl.SSLSocket, client: Peer, request: messages.Message) -> None:
        """Answers a probe with the devices, their memory and its holders."""
        self._controls.check_not_paused()
        messages.send(connection)  # The client times the round trip by this empty answer.
        # Sessions that the client has given up end first, so that their memory is reported as free.
        ended_ids = request.get("ended")
        if isinstance(ended_ids, list):
            for session_id in ended_ids:
                if session := self._sessions.get(_SessionKey(client.certificate, str(session_id))):
                    session.end()
        try:
            measured = self._budget.measure(skip_gpus=bool(request.get("briefly")))
        except Error as error:
            raise WorkerError(f"can't use its devices. {error}".rstrip(".")) from None
        devices = [
            {
                "description": self._budget.describe(index),
                "is_cpu": device.is_processor,
                "free_bytes": device.free_bytes,
                "total_bytes": device.total_bytes,
                "lendable_bytes": lendable_bytes,
            }
            for index, (device, lendable_bytes) in enumerate(measured)
        ]
        messages.send(
            connection,
            machine=machine_id(),
            devices=devices,
            holders=self._holders(),
            limit_bytes=self._controls.limit_bytes,
            features=FEATURES,
            installation=self._installation._asdict(),
        )

    def _holders(self) -> list[messages.Message]:
        """Returns each client that holds memory, with its bytes over all of its sessions, largest first."""
        held_bytes = collections.Counter[str]()
        for session in list(self._sessions.values()):
            held_bytes[session.client.name] += session.memory.held_bytes()
        return [{"name": name, "held_bytes": count} for name, count in held_bytes.most_common() if count]

    def _hold(self, connection: ssl.SSLSocket, key: _SessionKey, session: Session) -> None:
        """Lists a new session for as long as it lasts, so that its RPC connection can find it."""
        # `setdefault` is one step, so of two connections with the same key only one gets its session in.
        if len(self._sessions) >= _MAX_SESSIONS or self._sessions.setdefault(key, session) is not session:
            raise WorkerError(f"it serves {_MAX_SESSIONS} loads at most, and each once")
        try:
            self._controls.check_not_paused()  # only now, so that a pause either finds the session or refuses it
            messages.send(connection)
            session.hold(connection)
        finally:
            del self._sessions[key]
            if session.cause:
                self._say(f"Dropped {session.purpose} for {session.client.name}: {session.cause.rstrip('.')}.")
