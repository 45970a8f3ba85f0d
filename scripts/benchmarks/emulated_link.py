"""Emulates a slower network with a TCP relay on loopback, which can also be cut."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_CHUNK_BYTES = 2**16
_CHUNKS_IN_FLIGHT = 64  # like the buffers of a real connection, which make a sender wait


@dataclass(frozen=True)
class Link:
    """Describes a network link. The bandwidth holds for each direction of each connection."""

    round_trip_ms: float
    megabits_per_s: float

    def __str__(self) -> str:
        return f"{self.round_trip_ms:g} ms, {self.megabits_per_s:g} Mbit/s"


class Cable:
    """Counts the bytes that a relay carries, and lets any thread cut the link.

    While `whole` is cleared, the relay delivers nothing and closes nothing, like a network that drops every packet.
    """

    def __init__(self) -> None:
        self.whole = threading.Event()
        self.whole.set()
        self.carried_bytes = 0  # in both directions
        self.sent_bytes = 0  # from the clients alone


@contextlib.contextmanager
def relay(port: int, link: Link, cable: Cable | None = None) -> Iterator[int]:
    """Yields a loopback port whose connections lead to `port` over the link."""
    cable = cable or Cable()

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                _start_thread(_connect, client, port, link, cable)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _start_thread(accept)
        try:
            yield listener.getsockname()[1]
        finally:
            cable.whole.set()
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # closing alone wouldn't end the wait in accept()


def _connect(client: socket.socket, port: int, link: Link, cable: Cable) -> None:
    """Relays one connection in both directions until it ends."""
    cable.whole.wait()
    with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        to_server = _start_thread(_carry, client, server, link, cable, True)
        _carry(server, client, link, cable, from_client=False)
        to_server.join()


def _carry(source: socket.socket, sink: socket.socket, link: Link, cable: Cable, from_client: bool) -> None:
    """Relays one direction. This thread stamps each chunk with its time of arrival, and another delivers it then."""
    in_flight: queue.Queue[tuple[float, bytes] | None] = queue.Queue(_CHUNKS_IN_FLIGHT)  # None is the end

    def deliver() -> None:
        for arrives_at, data in iter(in_flight.get, None):
            time.sleep(max(0.0, arrives_at - time.perf_counter()))
            cable.whole.wait()
            cable.carried_bytes += len(data)
            if from_client:
                cable.sent_bytes += len(data)
            with contextlib.suppress(OSError):
                sink.sendall(data)
        cable.whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    delivery = _start_thread(deliver)
    one_way_s = link.round_trip_ms / 2 / 1000
    bytes_per_s = link.megabits_per_s * 1e6 / 8
    sent_at = 0.0  # when the last chunk has wholly entered the link
    with contextlib.suppress(OSError):
        while data := source.recv(_CHUNK_BYTES):
            sent_at = max(sent_at, time.perf_counter()) + len(data) / bytes_per_s
            in_flight.put((sent_at + one_way_s, data))
    in_flight.put(None)
    delivery.join()


def _start_thread(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
