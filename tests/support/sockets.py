"""Provides addresses on loopback that are closed, silent, or answer otherwise than a worker should."""

import contextlib
import socket
import struct
import threading


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def hello(*version):
    return struct.pack("<Q4B24x", 28, *version, 0)


@contextlib.contextmanager
def answering(reply):
    """Sends `reply` to the first client and hangs up. With None, it accepts and stays silent."""

    def serve():
        with contextlib.suppress(OSError), server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        if reply is not None:
            threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"
