"""This module opens TLS to the one worker whose certificate is pinned, wherever that worker is now."""

import contextlib
import queue
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence

from llmrun.cluster.pairing import discovery
from llmrun.cluster.pairing.identity import peer_fingerprint
from llmrun.errors import WorkerError
from llmrun.system.sockets import split_endpoint

DEADLINE_S = 1.5  # A worker that is switched off delays a load by this long.

_MDNS_DELAY_S = 0.15  # A known address usually answers by then, and no query is sent.
_MDNS = ""  # stands in place of an endpoint for the mDNS query

_Outcome = ssl.SSLSocket | Exception | None


def connect(endpoint: str, pin: str, context: ssl.SSLContext, timeout_s: float) -> ssl.SSLSocket:
    """Returns a connection to `endpoint`, whose certificate's fingerprint starts with `pin`.

    Raises OSError otherwise, having sent nothing but the handshake.
    """
    with socket.socket() as tcp:  # Wrapping takes its descriptor away, so closing it leaves the connection open.
        tcp.settimeout(timeout_s)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tcp.connect(split_endpoint(endpoint))
        connection = context.wrap_socket(tcp)
    if not peer_fingerprint(connection).startswith(pin):
        connection.close()
        raise ConnectionError("another machine or worker answers there, with another certificate")
    return connection


def find(
    endpoints: Sequence[str], pin: str, context: ssl.SSLContext, deadline_s: float = DEADLINE_S
) -> tuple[ssl.SSLSocket, str]:
    """Tries all the endpoints at once, and those that mDNS gives. Returns the first connection, and its endpoint.

    Raises a WorkerError whose text is the rest of a sentence about the worker.
    """
    deadline = time.monotonic() + deadline_s
    attempts = _Attempts()

    def try_endpoint(endpoint: str) -> None:
        attempts.start(endpoint, lambda: connect(endpoint, pin, context, deadline_s))

    def query_mdns() -> None:
        if not attempts.closed.wait(_MDNS_DELAY_S):
            discovery.locate(pin, deadline_s, try_endpoint)

    for endpoint in endpoints:
        try_endpoint(endpoint)
    is_on_loopback = all(each.startswith(("127.", "localhost:")) for each in endpoints)
    if not is_on_loopback:
        attempts.start(_MDNS, query_mdns)
    with contextlib.closing(attempts):
        found = attempts.first_connection(deadline)
    if not found:
        error = attempts.errors.get(endpoints[0], TimeoutError())
        raise WorkerError(f"can't be reached at {endpoints[0]}: {cause_of(error)}")
    return found


def cause_of(error: Exception | None) -> str:
    """Returns why a connection to a worker failed, as a clause for a user."""
    if isinstance(error, TimeoutError):
        return "it doesn't answer, so it is off, asleep or behind a firewall"
    if isinstance(error, ConnectionRefusedError):
        return "`llmrun worker` isn't running there"
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ConnectionResetError | BrokenPipeError):
        return "it closed the connection"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    return str(getattr(error, "strerror", None) or error)


class _Attempts:
    """Runs attempts to connect, each on a thread of its own. An attempt may start further ones.

    After `close`, every connection but the one that `first_connection` returned is closed, however late it comes.
    """

    def __init__(self) -> None:
        self.closed = threading.Event()
        self.errors: dict[str, Exception | None] = {}  # by endpoint
        self._lock = threading.Lock()
        self._pending: list[str] = []
        self._outcomes: queue.SimpleQueue[tuple[str, _Outcome]] = queue.SimpleQueue()

    def start(self, endpoint: str, attempt: Callable[[], ssl.SSLSocket | None]) -> None:
        self._pending.append(endpoint)
        threading.Thread(target=self._run, args=(endpoint, attempt), name="llmrun_connect", daemon=True).start()

    def first_connection(self, deadline: float) -> tuple[ssl.SSLSocket, str] | None:
        """Returns the first connection and its endpoint, or None once all attempts have failed or the time is up."""
        while self._pending:
            try:
                endpoint, outcome = self._outcomes.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                break
            self._pending.remove(endpoint)
            if isinstance(outcome, ssl.SSLSocket):
                return outcome, endpoint
            self.errors[endpoint] = outcome
        return None

    def close(self) -> None:
        with self._lock:
            self.closed.set()
        while not self._outcomes.empty():
            _, outcome = self._outcomes.get()
            if isinstance(outcome, ssl.SSLSocket):
                outcome.close()

    def _run(self, endpoint: str, attempt: Callable[[], ssl.SSLSocket | None]) -> None:
        outcome: _Outcome
        try:
            outcome = attempt()
        except Exception as error:  # Anybody on the network may provoke any kind of error in mDNS.
            outcome = error
        with self._lock:
            if isinstance(outcome, ssl.SSLSocket) and self.closed.is_set():
                outcome.close()
            self._outcomes.put((endpoint, outcome))
