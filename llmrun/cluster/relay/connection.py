"""This module wraps the socket to a worker, so that one thread can write to it while another reads."""

import io
import selectors
import socket
import ssl
import threading
from typing import Any

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_SEND_BYTES = 2**18  # at a time, so that the reading thread gets its turn
_RETRY_S = 0.5  # TLS may want to read in order to write, and the other way round


class Connection(io.RawIOBase):
    """Owns a plain or TLS socket. OpenSSL allows one call at a time, so each is made under a lock, and never blocks."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._lock = threading.Lock()
        self._readable = _selector(connected, selectors.EVENT_READ)
        self._writable = _selector(connected, selectors.EVENT_WRITE)
        self.moved_bytes = 0  # in both directions; it only shows that something has moved
        self.is_sending = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Waits for some bytes, and returns how many it has read, or 0 at the end of the stream."""
        while True:
            try:
                with self._lock:
                    count = self._socket.recv_into(buffer)
            except _WOULD_BLOCK:
                self._readable.select(_RETRY_S)
            else:
                self.moved_bytes += count
                return count

    def sendall(self, data: bytes) -> None:
        self.is_sending = True
        unsent = memoryview(data)
        while unsent:
            try:
                with self._lock:
                    count = self._socket.send(unsent[:_SEND_BYTES])
            except _WOULD_BLOCK:
                self._writable.select(_RETRY_S)
            else:
                self.moved_bytes += count
                unsent = unsent[count:]
        self.is_sending = False


def _selector(connected: socket.socket, event: int) -> selectors.BaseSelector:
    selector = selectors.DefaultSelector()
    selector.register(connected, event)
    return selector
