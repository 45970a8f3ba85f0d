"""This module accepts a paired worker's connections. It completes TLS with anybody, and finds out who each one is."""

import collections
import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from llmrun.cluster.pairing.identity import peer_fingerprint
from llmrun.cluster.pairing.peers import Peer
from llmrun.cluster.wire import messages
from llmrun.cluster.worker.state import WorkerState
from llmrun.errors import Error

Serve = Callable[[ssl.SSLSocket, Peer | None, messages.Message], None]
"""Takes a connection, its client if that is paired, and its first message. An Error that it raises is sent back."""

_DEADLINE_S = 10.0  # for the handshake and the first message together
_MAX_PENDING = 256
_MAX_PENDING_PER_HOST = 32


class _Pending(NamedTuple):
    """A connection whose first message has not arrived."""

    host: str
    accepted_at: float


class Listener:
    """Accepts on a thread of its own until the socket is closed, and calls `serve` on a new thread for each connection.

    Strangers can reach the port, so connections that have sent no message yet are limited in number and in time.
    """

    def __init__(self, listener: socket.socket, state: WorkerState, serve: Serve) -> None:
        self._listener = listener
        self._state = state
        self._serve = serve
        self._lock = threading.Lock()
        # The key is a duplicate of the connection's socket, since wrapping that in TLS takes its descriptor away.
        self._pending: dict[socket.socket, _Pending] = {}
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_overdue(self) -> None:
        """Interrupts the connections whose first message is late. Call it about once a second.

        A socket's timeout is not enough, since it starts again with each byte.
        """
        with self._lock:
            for duplicate, pending in self._pending.items():
                if time.monotonic() - pending.accepted_at > _DEADLINE_S:
                    messages.interrupt(duplicate)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                tcp, (host, _) = self._listener.accept()
                with self._lock:
                    counts = collections.Counter(each.host for each in self._pending.values())
                    if counts.total() >= _MAX_PENDING or counts[host] >= _MAX_PENDING_PER_HOST:
                        tcp.close()
                        continue
                    duplicate = tcp.dup()
                    self._pending[duplicate] = _Pending(host, time.monotonic())
                threading.Thread(target=self._handle, args=(tcp, duplicate), daemon=True).start()
            except (OSError, RuntimeError):  # The process is out of descriptors or threads, for now.
                time.sleep(0.1)

    def _handle(self, tcp: socket.socket, duplicate: socket.socket) -> None:
        """Completes TLS, reads the first message, calls `serve`, and closes the connection."""
        with contextlib.suppress(OSError, Error), contextlib.ExitStack() as stack:
            try:
                stack.enter_context(tcp)
                tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                tcp.settimeout(_DEADLINE_S)  # On Windows, an interruption may not wake a read.
                # They are read for each connection, since `llmrun unpair` changes them from another process.
                clients = {each.fingerprint: each for each in (*self._state.clients.all(), self._state.owner)}
                context = self._state.identity.as_server(each.certificate for each in clients.values())
                connection = stack.enter_context(context.wrap_socket(tcp, server_side=True))
                client = clients.get(peer_fingerprint(connection))
                if client:
                    messages.send(connection, build=messages.build())
                request = messages.receive(connection)
            finally:
                with self._lock, duplicate:
                    del self._pending[duplicate]
            try:
                self._serve(connection, client, request)
            except Error as error:
                messages.send_refusal(connection, error)
