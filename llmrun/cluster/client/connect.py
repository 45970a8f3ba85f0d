"""Opens TLS to the one worker whose certificate is pinned, wherever it is now."""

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

DEADLINE_S = 1.5  # what a worker that is off costs a load

_HEAD_START_S = 0.15  # of the known addresses over mDNS


def connect(endpoint: str, pin: str, context: ssl.SSLContext, timeout_s: float) -> ssl.SSLSocket:
    """Raises OSError. Nothing but the handshake has been sent by then."""
    with socket.socket() as bare:  # wrapping takes its descriptor away
        bare.settimeout(timeout_s)
        bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bare.connect(split_endpoint(endpoint))
        connection = context.wrap_socket(bare)
    if not peer_fingerprint(connection).startswith(pin):
        connection.close()
        raise ConnectionError("another machine or worker answers there, with another certificate")
    return connection


def find(
    endpoints: Sequence[str], pin: str, context: ssl.SSLContext, deadline_s: float = DEADLINE_S
) -> tuple[ssl.SSLSocket, str]:
    """Tries all the endpoints at once, and those that mDNS gives. Returns the connection, and where it leads.

    Its WorkerError is the rest of a sentence about the worker.
    """
    deadline, lock, settled = time.monotonic() + deadline_s, threading.Lock(), threading.Event()
    outcomes: queue.SimpleQueue[tuple[str, ssl.SSLSocket | Exception | None]] = queue.SimpleQueue()
    pending: list[str] = []

    def start(label: str, attempt: Callable[[], ssl.SSLSocket | None]) -> None:
        def run() -> None:
            outcome: ssl.SSLSocket | Exception | None
            try:
                outcome = attempt()
            except Exception as error:  # mDNS's too, which anybody may have provoked
                outcome = error
            with lock:
                if isinstance(outcome, ssl.SSLSocket) and settled.is_set():
                    outcome.close()
                outcomes.put((label, outcome))

        pending.append(label)
        threading.Thread(target=run, name="llmrun_dial", daemon=True).start()

    def dial(endpoint: str) -> None:
        start(endpoint, lambda: connect(endpoint, pin, context, deadline_s))

    def ask_around() -> None:
        if not settled.wait(_HEAD_START_S):
            discovery.locate(pin, deadline_s, dial)

    for endpoint in endpoints:
        dial(endpoint)
    if not all(each.startswith(("127.", "localhost:")) for each in endpoints):
        start("", ask_around)
    causes: dict[str, str] = {}
    try:
        with contextlib.suppress(queue.Empty):
            while pending:
                label, outcome = outcomes.get(timeout=max(0, deadline - time.monotonic()))
                pending.remove(label)
                if isinstance(outcome, ssl.SSLSocket):
                    return outcome, label
                causes[label] = cause_of(outcome)
    finally:
        with lock:
            settled.set()
        while not outcomes.empty():
            if isinstance(late := outcomes.get()[1], ssl.SSLSocket):
                late.close()
    raise WorkerError(f"can't be reached at {endpoints[0]}: {causes.get(endpoints[0], cause_of(TimeoutError()))}")


def cause_of(error: Exception | None) -> str:
    if isinstance(error, TimeoutError):
        return "it doesn't answer, so it is off, asleep or behind a firewall"
    if isinstance(error, ConnectionRefusedError):
        return "`llmrun worker` isn't running there"
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ConnectionResetError | BrokenPipeError):
        return "it closed the connection"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    return str(getattr(error, "strerror", None) or error)
