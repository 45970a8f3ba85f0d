"""uvicorn's HTTP, which by itself takes headers without end, and waits for ever on a client that has gone quiet."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llmrun.server import limits

_LOOKS = 4  # at a connection, in the time that its client may be silent
# Java's client and `curl --http2` offer this. The parser would take the body for the other protocol's.
_UPGRADE = re.compile(rb"\r\nupgrade: *h2c(?=\r\n|$)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    _is_in_request = False
    _loose_bytes = 0  # since the last of a body: headers, trailers and the like
    _silent_looks = _unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(limits.SILENCE_S / _LOOKS, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_in_request:
            head, end, rest = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"", head) + end + rest
        self._silent_looks, self._loose_bytes = 0, self._loose_bytes + len(data)
        super().data_received(data)
        if self._loose_bytes > limits.HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are longer than {limits.HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._is_in_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > limits.HEAD_BYTES:
            raise ValueError("The headers came whole in one read, but are too long.")  # which uvicorn answers with 400
        self._loose_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._loose_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_request = False
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._silent_looks = 0
        super().resume_writing()

    def _look(self) -> None:
        before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        is_idle = not self.cycle or self.cycle.response_complete
        should_send = not self._unsent_bytes and (is_idle or self._is_in_request) and not self.flow.read_paused
        should_read = self._unsent_bytes >= max(1, before)
        self._silent_looks = self._silent_looks + 1 if should_send or should_read else 0
        if self._silent_looks > _LOOKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(limits.SILENCE_S / _LOOKS, self._look)
