"""A relay on loopback that behaves like a slower network."""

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
    round_trip_ms: float
    megabits_per_s: float

    def __str__(self) -> str:
        return f"{self.round_trip_ms:g} ms, {self.megabits_per_s:g} Mbit/s"


class Cable:
    """Counts what a relay carries, and holds all of it back while it is cut."""

    def __init__(self) -> None:
        self.whole = threading.Event()
        self.whole.set()
        self.carried_bytes = 0  # both ways


@contextlib.contextmanager
def relay(port: int, link: Link, cable: Cable | None = None) -> Iterator[int]:
    """Yields a port that leads to `port`."""
    cable = cable or Cable()

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                _start(_connect, listener.accept()[0], port, link, cable)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _start(accept)
        try:
            yield listener.getsockname()[1]
        finally:
            cable.whole.set()
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # closing alone wouldn't end the wait in accept()


def _connect(client: socket.socket, port: int, link: Link, cable: Cable) -> None:
    cable.whole.wait()
    with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        upwards = _start(_carry, client, server, link, cable)
        _carry(server, client, link, cable)
        upwards.join()


def _carry(source: socket.socket, sink: socket.socket, link: Link, cable: Cable) -> None:
    in_flight: queue.Queue[tuple[float, bytes]] = queue.Queue(_CHUNKS_IN_FLIGHT)

    def deliver() -> None:
        while (item := in_flight.get())[1]:
            time.sleep(max(0.0, item[0] - time.perf_counter()))
            cable.whole.wait()
            cable.carried_bytes += len(item[1])
            with contextlib.suppress(OSError):
                sink.sendall(item[1])
        cable.whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    delivery, free_at = _start(deliver), 0.0
    with contextlib.suppress(OSError):
        while data := source.recv(_CHUNK_BYTES):
            free_at = max(free_at, time.perf_counter()) + len(data) * 8 / (link.megabits_per_s * 1e6)
            in_flight.put((free_at + link.round_trip_ms / 2000, data))
    in_flight.put((0, b""))
    delivery.join()


def _start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
