"""A paired worker's port. It completes TLS with anybody, and says of each connection who it is from."""

import collections
import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable

from llmrun.cluster.pairing.identity import peer_fingerprint
from llmrun.cluster.pairing.peers import Peer
from llmrun.cluster.wire import messages
from llmrun.cluster.worker.state import WorkerState
from llmrun.errors import Error

Serve = Callable[[ssl.SSLSocket, Peer | None, messages.Message], None]
"""Takes a connection, its client if that is paired, and its first message."""

_DEADLINE_S = 10.0  # for the handshake and the first message together
_MOST_WAITING, _MOST_WAITING_PER_HOST = 256, 32


class Listener:
    def __init__(self, listener: socket.socket, station: WorkerState, serve: Serve) -> None:
        self._listener, self._station, self._serve = listener, station, serve
        self._lock = threading.Lock()
        # A twin of each connection, its host, and since when.
        self._waiting: dict[socket.socket, tuple[str, float]] = {}
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_off_dawdlers(self) -> None:
        """Call it every second or so. A socket's timeout starts again with each byte."""
        with self._lock:
            for twin, (_, since) in self._waiting.items():
                if time.monotonic() - since > _DEADLINE_S:
                    messages.interrupt(twin)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                bare, (host, _) = self._listener.accept()
                with self._lock:
                    counts = collections.Counter(each for each, _ in self._waiting.values())
                    if counts.total() >= _MOST_WAITING or counts[host] >= _MOST_WAITING_PER_HOST:
                        bare.close()
                        continue
                    self._waiting[twin := bare.dup()] = host, time.monotonic()
                threading.Thread(target=self._admit, args=(bare, twin), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(0.1)

    def _admit(self, bare: socket.socket, twin: socket.socket) -> None:
        with contextlib.suppress(OSError, Error), contextlib.ExitStack() as stack:
            try:
                stack.enter_context(bare).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                bare.settimeout(_DEADLINE_S)  # on Windows, an interruption may not wake a read
                clients = {each.fingerprint: each for each in self._station.clients.all()}
                context = self._station.identity.as_server(each.certificate for each in clients.values())
                connection = stack.enter_context(context.wrap_socket(bare, server_side=True))
                if client := clients.get(peer_fingerprint(connection)):
                    messages.send(connection, build=messages.build())
                request = messages.receive(connection)
            finally:
                with self._lock, twin:
                    del self._waiting[twin]
            try:
                self._serve(connection, client, request)
            except Error as error:
                messages.send(connection, error=str(error))
