"""Adds limits to uvicorn's HTTP, which by itself takes headers without end and waits for ever on a silent client."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llmrun.server import limits

_CHECKS_PER_SILENCE = 4  # how often a connection is checked in the time that its client may be silent
# Java's client and `curl --http2` offer this. The parser would take the body for the other protocol's.
_H2C_UPGRADE = re.compile(rb"\r\nupgrade: *h2c(?=\r\n|$)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    """Serves one client's connection, on the event loop's thread.

    The client is dropped if it is silent for `limits.SILENCE_S` while it should be sending a request or reading a
    reply. Waiting for the server doesn't count as silence.
    """

    _is_in_request = False  # a request has begun to arrive, and is not yet whole
    _bytes_outside_body = 0  # of headers, trailers and the like, since the last piece of a body
    _silent_checks = 0  # in a row
    _unsent_bytes = 0  # at the last check

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_in_request:
            head, blank_line, rest = data.partition(b"\r\n\r\n")
            data = _H2C_UPGRADE.sub(b"", head) + blank_line + rest
        self._silent_checks = 0
        self._bytes_outside_body += len(data)
        super().data_received(data)
        if self._bytes_outside_body > limits.HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are longer than {limits.HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._is_in_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > limits.HEAD_BYTES:
            raise ValueError("The headers came whole in one read, but are too long.")  # which uvicorn answers with 400
        self._bytes_outside_body = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_request = False
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._silent_checks = 0  # the client has read something
        super().resume_writing()

    def _schedule_check(self) -> None:
        self._timer = self.loop.call_later(limits.SILENCE_S / _CHECKS_PER_SILENCE, self._check_silence)

    def _check_silence(self) -> None:
        """Drops the connection if the server has been waiting for the client at too many checks in a row."""
        unsent_before = self._unsent_bytes
        self._unsent_bytes = self.transport.get_write_buffer_size()
        is_idle = not self.cycle or self.cycle.response_complete
        should_send = not self._unsent_bytes and (is_idle or self._is_in_request) and not self.flow.read_paused
        should_read = self._unsent_bytes > 0 and self._unsent_bytes >= unsent_before
        if should_send or should_read:
            self._silent_checks += 1
        else:
            self._silent_checks = 0
        if self._silent_checks > _CHECKS_PER_SILENCE:
            self.transport.abort()
        else:
            self._schedule_check()
